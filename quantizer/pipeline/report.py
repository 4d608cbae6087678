"""Sums up a plan and its errors."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from model_registry.rules import ROLES
from quantizer.checkpoint.side_files import KERNELS
from quantizer.checkpoint.store import Store
from quantizer.core.messages import log, some
from quantizer.core.options import Options
from quantizer.core.results import Report, RoleSummary
from quantizer.execution.units import Outcome, Unit
from quantizer.model.parallel import parallel_flags
from quantizer.planning.experts import spell
from quantizer.planning.plan import Plan
from quantizer.planning.tasks import Convert

WORST = 5
_SHAPING = (
    *("importance", "layout", "family", "shard_size", "calibrate", "calibrate_text", "statistics", "imatrix"),
    *("fit", "context", "sequences", "kv_dtype", "usable_memory", "target_size", "target_bits"),
)


@dataclass
class Errors:
    """Sums of squares, by matrix."""

    errors: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, error: float, weights: float) -> None:
        self.errors[name] = self.errors.get(name, 0.0) + error
        self.weights[name] = self.weights.get(name, 0.0) + weights

    def relative(self, names: Iterable[str]) -> float | None:
        """To four digits, which is as far as devices of one kind agree."""
        if not (names := [name for name in names if name in self.errors]):
            return None
        total = sum(self.weights[name] for name in names)
        return float(f"{sum(self.errors[name] for name in names) / total:.4g}") if total else 0.0

    def worst(self) -> tuple[tuple[str, float], ...]:
        each = [(name, self.relative([name]) or 0.0) for name in self.errors]
        return tuple(sorted(each, key=lambda pair: -pair[1])[:WORST])


def error_limit(bits: int) -> float:
    """Several times what any scheme of this width gives, so beyond it something is wrong."""
    return {2: 0.6, 3: 0.25}.get(bits, 0.1)


def measure_errors(plan: Plan, units: list[Unit], outcomes: list[Outcome], with_feedback: bool) -> Errors:
    # Error feedback moves weights far on purpose, where few inputs carry most of the power.
    allowance = 4 if with_feedback else 1
    errors, limits, spoilt = Errors(), {}, set()
    for unit, outcome in zip(units, outcomes, strict=True):
        task = unit.task
        if isinstance(task, Convert) and task.action == "encode" and task.scheme:
            errors.add(task.matrix.name, outcome.squared_error, outcome.squared_weights)
            limits[task.matrix.name] = min(allowance * error_limit(task.scheme.values.bits), 0.9)
        elif outcome.non_finite:
            spoilt.add(next(iter(task.slots.values())).name)
    if spoilt:
        errors.notes.append(f"the source holds NaN or Inf in {some(spoilt)}; it was carried over as it is")
    if poor := [name for name, limit in limits.items() if errors.errors[name] > limit * errors.weights[name]]:
        errors.notes.append(f"the scheme represents {some(poor)} badly; consider --exclude for them")
    for note in errors.notes:
        log.warning(note)
    return errors


def report_of(plan: Plan, output: Path, skipped: Mapping[str, str], options: Options, errors: Errors) -> Report:
    conversion, checkpoint = plan.conversion, plan.inventory.checkpoint
    output_bytes = conversion.output_bytes.total()
    roles = tuple(
        RoleSummary(
            role=choice.role,
            scheme=choice.scheme,
            weights=conversion.weights[choice],
            output_bytes=conversion.output_bytes[choice],
            relative_mse=errors.relative(name for name in errors.errors if conversion.encoded[name] == choice),
        )
        for choice in sorted(conversion.weights, key=lambda choice: (ROLES.index(choice.role), choice.scheme))
    )
    return Report(
        output=output,
        family=plan.inventory.family.title,
        layout=plan.layout.name,
        source_bytes=sum(stored.nbytes for stored in checkpoint.stored.values()),
        output_bytes=output_bytes,
        bits_per_weight=output_bytes * 8 / conversion.weights.total(),
        roles=roles,
        tensors=conversion.choices,
        skipped_files=skipped,
        notes=(*plan.inventory.notes, *errors.notes),
        tensor_parallel=plan.tensor_parallel,
        serve=serve_commands(
            shlex.quote(str(output)),
            plan.layout.needs_plugin,
            plan.fit.serve_flags or parallel_flags(options.tp or 1, options.expert_parallel),
        ),
        allocation=plan.fit.allocation,
        memory_per_card=plan.fit.memory_per_card,
        relative_mse=errors.relative(errors.errors),
        worst=errors.worst(),
    )


def serve_commands(folder: str, needs_plugin: bool, flags: Iterable[str] = ()) -> tuple[str, ...]:
    serve = " ".join(["vllm serve", folder, *flags])
    return (f"pip install {folder}/{KERNELS}/*.whl", serve) if needs_plugin else (serve,)


def command_line(store: Store, scheme: str | None, options: Options) -> str:
    words = ["quantize", "--model", store.repo or store.name]
    words += ["--revision", store.revision] if store.revision else []
    return shlex.join([*words, *(["--scheme", scheme] if scheme else []), *shaping_flags(options)])


def shaping_flags(options: Options) -> list[str]:
    """The options that the output depends on, with no path of this machine."""
    words = [word for key, value in options.set.items() for word in ("--set", f"{key}={value}")]
    words += [word for pattern in options.exclude for word in ("--exclude", pattern)]
    words += [f"--codebook={','.join(map(str, options.codebook))}"] if options.codebook else []
    words += ["--keep-experts", spell(options.keep_experts)] if options.keep_experts else []
    for name in (*_SHAPING, *(("tp", "expert_parallel") if options._allocates else ())):
        if (value := getattr(options, name)) != getattr(Options(), name):
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [Path(str(value)).name])]
    return words
