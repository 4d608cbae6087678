"""Executors on a Ray cluster: one on each node, since one node owns each output shard."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantizer.core import VERSION, Options, QuantizeError, sync_file
from quantizer.core.devices import device_kind
from quantizer.writer import UnitResult

from .process_executor import ExecutorLost, ExecutorPool, local_executor
from .resources import budgets
from .thread_executor import run_split
from .units import Unit


class _Node:
    """The actor."""

    def __init__(self, options: Options) -> None:
        self._budgets = budgets(options)

    def describe(self) -> tuple[str, str]:
        return VERSION, " + ".join(sorted({device_kind(budget.device) for budget in self._budgets}))

    def start(self, sources: Mapping[str, Path], folder: Path) -> None:
        if not folder.is_dir():
            raise QuantizeError(f"a Ray node cannot see {folder}; source and output must be on shared storage")
        self._folder, self._executor = folder, local_executor(sources, folder, self._budgets)

    def run(self, batch: list[Unit]) -> list[UnitResult]:
        ways = len(self._budgets) if len(self._budgets) > 1 else self._budgets[0].threads
        results = run_split(self._executor, ways, batch)
        # Only this machine can make its writes durable.
        sync_file(self._folder / batch[0].output_file)
        return results


class RayExecutor:
    def __init__(self, ray: Any, node: dict[str, Any], options: Options) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._ray, self.name = ray, f"the node {node['NodeManagerHostname']} ({node['NodeID'][:8]})"
        resources = node["Resources"]
        gpus = 0 if options.device == "cpu" else int(resources.get("GPU", 0))
        threads = options.threads or (None if gpus else max(1, int(resources.get("CPU", 1))))
        own = replace(options, device="all" if gpus else "cpu", threads=threads, gpu_streaming=bool(gpus))
        pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor = ray.remote(num_cpus=0, num_gpus=gpus, max_concurrency=2, scheduling_strategy=pinned)(_Node)
        self._actor = actor.remote(own)

    def call(self, method: str, *arguments: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(getattr(self._actor, method).remote(*arguments))
        except errors.RayTaskError as error:
            raise error.cause from error
        except errors.RayError as error:
            raise ExecutorLost(str(error).strip().splitlines()[-1]) from error

    def run(self, batch: list[Unit]) -> list[UnitResult]:
        return list(self.call("run", batch))

    def successor(self) -> None:
        return None

    def close(self) -> None:
        self._ray.kill(self._actor)


class Cluster:
    def __init__(self, options: Options) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError as error:
            raise QuantizeError("--ray needs Ray; install nibblewise with its `ray` extra on every node") from error
        self._ray, self._connected_here = ray, not ray.is_initialized()
        try:
            if self._connected_here:
                ray.init(address=options.ray, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise QuantizeError(
                f"no Ray cluster answers at {options.ray}; start one with `ray start --head`"
            ) from error
        nodes = [node for node in ray.nodes() if node["Alive"] and {"CPU", "GPU"} & set(node["Resources"])]
        if options.device != "cpu" and any("GPU" in node["Resources"] for node in nodes):
            nodes = [node for node in nodes if "GPU" in node["Resources"]]
        self.executors = [RayExecutor(ray, node, options) for node in nodes]
        try:
            found = {executor.call("describe") for executor in self.executors}
        except ExecutorLost as error:
            self.close()
            raise QuantizeError(f"a Ray node cannot start nibblewise ({error}); install it on every node") from error
        if {version for version, _ in found} != {VERSION}:
            self.close()
            raise QuantizeError(f"the Ray cluster needs nodes with CPUs or GPUs, each with nibblewise {VERSION}")
        self.device_kind = " + ".join(sorted({kind for _, kind in found}))

    def pool(self, sources: Mapping[str, Path], folder: Path) -> ExecutorPool:
        for executor in self.executors:
            executor.call("start", sources, folder)
        return ExecutorPool(self.executors, owned_shards=True)

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()
