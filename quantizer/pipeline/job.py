"""What was asked for, checked against the model's headers."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantizer.calibration import given_measurements
from quantizer.checkpoint import open_checkpoint
from quantizer.core import Options, QuantizeError, allocates, log
from quantizer.execution import check_importance
from quantizer.formats import Measurements
from quantizer.model import Model, read_model
from quantizer.planning import FITTED, Plan, Recipe, get_recipe, make_plan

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


@dataclass(frozen=True)
class Job:
    model: Model
    recipe: Recipe
    options: Options
    output: Path
    measured: Measurements | None  # from a file


@_without_cycle_collection()
def open_job(source: str | Path, scheme: str | None, output: str | Path | None, options: Options) -> Job:
    if scheme is None and not allocates(options):
        raise QuantizeError("choose a scheme with --scheme (`quantize list` shows them), or a size with --fit")
    recipe = FITTED if scheme is None else get_recipe(scheme)
    _check_flags(options)
    check_importance(options.importance)
    model = read_model(open_checkpoint(source, options.revision), options.family)
    folder = Path(output or f"{model.checkpoint.store.name}-{recipe.name}").expanduser()
    return Job(model, recipe, options, folder, given_measurements(model, options))


@_without_cycle_collection()
def plan_job(job: Job, measured: Measurements | None, told: Collection[str] = ()) -> Plan:
    """Warns of the plan's notes, except those that were `told` already."""
    plan = make_plan(job.model, job.recipe, job.options, measured)
    for note in plan.notes:
        if note not in told:
            log.warning(note)
    return plan
