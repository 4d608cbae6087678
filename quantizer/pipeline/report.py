"""Sums up a plan and its errors."""

from collections.abc import Iterable

from model_registry import ROLES
from quantizer.checkpoint import side_files
from quantizer.core import Report, RoleSummary, log, shell_path, some
from quantizer.execution import Unit
from quantizer.formats import KERNELS
from quantizer.model import parallel_flags
from quantizer.planning import Plan, unquantized_shares
from quantizer.verification.errors import Errors, error_limit
from quantizer.writer import UnitResult

from .job import Job


def measure_errors(units: list[Unit], results: list[UnitResult], with_ldlq: bool) -> tuple[Errors, list[str]]:
    """With notes on what is suspicious."""
    # LDLQ moves weights far on purpose, where few inputs carry most of the power.
    allowance = 4 if with_ldlq else 1
    sums, limits, spoilt = dict[str, tuple[float, float]](), {}, set()
    for unit, result in zip(units, results, strict=True):
        if unit.task.action == "encode":
            error, weights = sums.get(unit.matrix.name, (0.0, 0.0))
            sums[unit.matrix.name] = error + result.squared_error, weights + result.squared_weights
            limits[unit.matrix.name] = min(allowance * error_limit(unit.scheme.codec.bits), 0.9)
        elif result.non_finite:
            spoilt.add(next(iter(unit.task.slots.values())).name)
    notes = [f"the source holds NaN or Inf in {some(spoilt)}; it was carried over as it is"] if spoilt else []
    if poor := [name for name, (error, weights) in sums.items() if error > limits[name] * weights]:
        notes.append(f"the scheme represents {some(poor)} badly; consider --exclude for them")
    for note in notes:
        log.warning(note)
    return Errors(sums), notes


def report_of(job: Job, plan: Plan, errors: Errors | None = None, notes: Iterable[str] = ()) -> Report:
    conversion, checkpoint, options, errors = plan.conversion, plan.model.checkpoint, job.options, errors or Errors()
    output_bytes = conversion.output_bytes.total()
    roles = tuple(
        RoleSummary(
            role=choice.role,
            scheme=choice.scheme,
            weights=conversion.weights[choice],
            output_bytes=conversion.output_bytes[choice],
            relative_mse=errors.relative(name for name in errors.sums if conversion.encoded[name] == choice),
        )
        for choice in sorted(conversion.weights, key=lambda choice: (ROLES.index(choice.role), choice.scheme))
    )
    return Report(
        output=job.output,
        family=plan.model.family.title,
        layout=plan.layout.name,
        source_bytes=sum(stored.nbytes for stored in checkpoint.stored.values()),
        output_bytes=output_bytes,
        bits_per_weight=output_bytes * 8 / conversion.weights.total(),
        roles=roles,
        tensors=conversion.choices,
        skipped_files=side_files(checkpoint).skipped,
        notes=(*plan.notes, *notes),
        tensor_parallel=plan.tensor_parallel,
        serve=serve_commands(
            shell_path(job.output),
            plan.layout.needs_plugin,
            [*([] if plan.fit.tp else parallel_flags(options.tp or 1, plan.expert_parallel)), *plan.serve_flags],
            plan.fit.serve_variables,
        ),
        allocation=plan.fit.allocation,
        memory_per_card=plan.fit.memory_per_card,
        stages=plan.fit.stages,
        advice=plan.fit.advice,
        alternatives=plan.fit.alternatives,
        relative_mse=errors.relative(),
        worst=errors.worst(),
        unquantized=unquantized_shares(plan.model, plan.assignment),
    )


def serve_commands(folder: str, needs_plugin: bool, flags: Iterable[str], variables: Iterable[str]) -> tuple[str, ...]:
    serve = " ".join([*variables, "vllm serve", folder, *flags])
    return (f"pip install {folder}/{KERNELS}/*.whl", serve) if needs_plugin else (serve,)
