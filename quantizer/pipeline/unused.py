"""Notes on the options that a run cannot honour."""

from collections.abc import Iterator

from quantizer.core import Options, allocates, calibrates, flag
from quantizer.model import TEXT_ONLY
from quantizer.planning import FITTED, Convert, Plan
from schemes import Table

from .naming import provisional, scheme_label

_MEASURING = ("calibrate", "calibrate_text", "statistics", "imatrix")
_RUNNING = ("save_statistics", "device", "gpu_streaming", "threads", "max_memory", "ray", "push", "private")


def _given(options: Options, *names: str) -> str:
    return ", ".join(flag(name) for name in names if getattr(options, name) != getattr(Options(), name))


def unused_options(plan: Plan, options: Options) -> Iterator[str]:
    if plan.recipe is not FITTED and scheme_label(plan, options) != plan.recipe.name:
        goal = _given(options, "fit", "target_size", "target_bits")
        cause = f"{goal} chooses the schemes" if goal else "--set and --exclude override it"
        yield f"--scheme {plan.recipe.name} does not say what the output holds, because {cause}"
    if options.expert_parallel and not (plan.expert_parallel and (plan.fit.tp or options.tp or 1) > 1):
        yield "--expert-parallel has no effect: it needs several GPUs (--tp or --fit), and an expert for each of them"
    longest = plan.model.checkpoint.sizes.served.max_context
    if options.context and longest and options.context > longest:
        yield f"--context is beyond the model's {longest} tokens, which vLLM refuses unless its RoPE is scaled"
    if options.ray and options.device not in (None, "cpu", "all"):
        yield f"--device {options.device} chooses no worker with --ray, which uses every GPU of the cluster"
    if options.ray and options.gpu_streaming:
        yield "--gpu-streaming has no effect with --ray, whose GPU nodes always stream"
    if options.text_only and TEXT_ONLY not in plan.model.left_out.values():
        yield "--text-only has no effect: this model has no vision or audio tower"
    if options.quick and not calibrates(options):
        yield "--quick has no effect without --calibrate"
    if calibrates(options) and (limits := _given(options, "gpu_streaming", "max_memory")):
        yield f"calibration holds a whole layer, and is not limited by {limits}"
    if not provisional(plan, options):
        yield from _unused_by_the_schemes(plan, options)


def _unused_by_the_schemes(plan: Plan, options: Options) -> Iterator[str]:
    tasks = plan.conversion.tasks
    schemes = {task.scheme for task in tasks if isinstance(task, Convert) and task.action == "encode" and task.scheme}
    tables = {scheme.values.entries for scheme in schemes if isinstance(scheme.values, Table)}
    if options.codebook and options.codebook not in tables:
        yield "--codebook has no effect: no matrix is encoded with a scheme that has the IQ4_NL table"
    # An allocation uses the measured sensitivities, whichever schemes it ends with.
    weighting = _given(options, "importance", *(("imatrix",) if allocates(options) else _MEASURING))
    if weighting and not any(scheme.codec.weighted for scheme in schemes):
        names = " or ".join(sorted(scheme.name for scheme in schemes))
        cause = f"neither importance nor LDLQ applies to {names}" if names else "no matrix is encoded anew"
        yield f"{weighting} has no effect on the rounding: {cause}"


def unused_by_a_dry_run(options: Options) -> list[str]:
    flags = _given(options, "calibrate", "calibrate_text", *_RUNNING)
    differs = "; the real run may choose other schemes" if calibrates(options) else ""
    return [f"a dry run reads only headers, and neither uses nor checks {flags}{differs}"] if flags else []
