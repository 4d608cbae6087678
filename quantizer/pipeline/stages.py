"""The main job."""

import gc
import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantizer.checkpoint.checkpoint import open_checkpoint
from quantizer.checkpoint.side_files import CARD, KERNELS, SOURCE_CARD, side_files
from quantizer.core.errors import QuantizeError
from quantizer.core.messages import log
from quantizer.core.options import Options
from quantizer.core.results import Report
from quantizer.core.version import VERSION
from quantizer.execution.executors import Workforce
from quantizer.execution.importance import Guides, check_importance
from quantizer.execution.units import cut_units
from quantizer.formats.manifest import digest, read_manifest
from quantizer.formats.statistics import Measurements
from quantizer.model.model import take_inventory
from quantizer.planning.plan import make_plan
from quantizer.planning.recipes import FITTED, get_recipe
from quantizer.publishing.card import model_card
from quantizer.publishing.push import check_destination, push_folder
from quantizer.writer.finish import shard_checksums, write_side_files
from quantizer.writer.shards import fill_shards, with_workforce
from quantizer.writer.staging import Staging, check_output
from quantizer.writer.wheel import build_wheel

from .calibration import Calibration
from .report import Errors, command_line, measure_errors, report_of, shaping_flags

_NEEDS = {"private": "push", "context": "fit", "sequences": "fit", "kv_dtype": "fit", "usable_memory": "fit"}


def _check_flags(options: Options) -> None:
    for flag, needed in _NEEDS.items():
        if getattr(options, flag) and not getattr(options, needed):
            raise QuantizeError(f"--{flag.replace('_', '-')} only applies with --{needed}")


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """A plan is millions of objects that all stay, and looking through them again and again doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Job:
    """Everything that is known, and refused, before a byte is written."""

    @_without_cycle_collection()
    def __init__(self, model: str | Path, scheme: str | None, output: str | Path | None, options: Options) -> None:
        if scheme is None and not options._allocates:
            raise QuantizeError("choose a scheme with --scheme (`quantize list` shows them), or a size with --fit")
        recipe = FITTED if scheme is None else get_recipe(scheme)
        _check_flags(options)
        check_importance(options.importance)
        self.options = options
        self.checkpoint = open_checkpoint(model, options.revision)
        self._inventory = take_inventory(self.checkpoint, options.family)
        self.calibration = Calibration(self._inventory, options)
        self._recipe, self._told = recipe, set[str]()
        self._plan_with(self.calibration.given)
        self.output = Path(output or f"{self.checkpoint.store.name}-{recipe.name}").expanduser()
        self.copied, self.skipped = side_files(self.checkpoint)
        self.command = command_line(self.checkpoint.store, recipe.name if scheme else None, options)

    def _plan_with(self, measured: Measurements | None) -> None:
        self._measured, self.plan = measured, make_plan(self._inventory, self._recipe, self.options, measured)
        for note in self.plan.inventory.notes:
            if note not in self._told:
                log.warning(note)
        self._told.update(self.plan.inventory.notes)

    def report(self, errors: Errors | None = None) -> Report:
        return report_of(self.plan, self.output, self.skipped, self.options, errors or Errors())

    def identity(self, device_kind: str) -> dict[str, str]:
        headers = hashlib.sha256(b"".join(shard.header for shard in self.plan.shards)).hexdigest()
        return {
            "the source": digest([self.checkpoint.store.stamp(), self.checkpoint.config]),
            "an option": digest(
                [shaping_flags(self.options), self._recipe.name, headers, self.plan.config, self.calibration.stamp()]
            ),
            "the kind of device": device_kind,
            "the version of nibblewise": VERSION,
        }

    def write(self, staging: Staging, workforce: Workforce) -> Report:
        if self.calibration.runs_the_model and self._measured is None:
            self._plan_with(self.calibration.measure(staging))
        plan, store = self.plan, self.checkpoint.store
        files: dict[str, Path | bytes] = {file: store.path(file) for file in self.copied}
        guides = Guides(plan.inventory, self.options.importance, self._measured.importance if self._measured else {})
        units = cut_units(plan.conversion.tasks, guides.all())
        execute = self.calibration.executor(plan.inventory, staging, with_workforce(workforce, staging))
        outcomes = fill_shards(self.checkpoint, plan.shards, units, staging, execute, self.options.progress)
        report = self.report(measure_errors(plan, units, outcomes, self.calibration.runs_the_model))
        run = self._record(report)
        source_card = files.pop(CARD, None)
        if isinstance(source_card, Path):
            files.setdefault(SOURCE_CARD, source_card)
        files[CARD] = model_card(run, source_card.read_bytes() if isinstance(source_card, Path) else None)
        if plan.layout.needs_plugin:
            name, wheel = build_wheel()
            files[f"{KERNELS}/{name}"] = wheel
        earlier = read_manifest(store)
        stacks = (earlier.stacks if earlier else {}) | plan.conversion.stacks
        checksums = shard_checksums(plan.shards, units, outcomes)
        write_side_files(staging.files, plan.shards, checksums, plan.config, files, stacks, run)
        staging.commit()
        return report

    def _record(self, report: Report) -> dict[str, Any]:
        store = self.checkpoint.store
        return {
            "source": {"name": store.name, "repo": store.repo, "revision": store.revision},
            "layers": self.checkpoint.count("num_hidden_layers"),
            "command": self.command,
            "scheme": self.plan.recipe.name,
            "layout": report.layout,
            "output_bytes": report.output_bytes,
            "bits_per_weight": round(report.bits_per_weight, 4),
            "relative_mse": report.relative_mse,
            "roles": [asdict(role) for role in report.roles],
            "worst": report.worst,
            "tensor_parallel": report.tensor_parallel,
            "serve_flags": self.plan.fit.serve_flags,
        }


@_without_cycle_collection()
def dry_run(model: str | Path, scheme: str | None, output: str | Path | None, options: Options) -> Report:
    return Job(model, scheme, output, options).report()


def run(model: str | Path, scheme: str | None, output: str | Path | None, options: Options) -> Report:
    with closing(Workforce(options)) as workforce:
        job = Job(model, scheme, output, options)
        check_output(job.output, job.checkpoint.store)
        job.calibration.prepare(job.output)
        if options.push:
            check_destination(options.push, options.private, options.overwrite, job.command)
        with Staging(job.output, job.identity(workforce.device_kind), options.overwrite).held() as staging:
            report = job.report() if staging.finished else job.write(staging, workforce)
            if options.push:
                push_folder(job.output, options.push, options.private, options.overwrite)
    return report
