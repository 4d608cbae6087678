"""What was asked for, checked against the model's headers."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from quantizer.calibration import given_measurements
from quantizer.checkpoint import open_checkpoint
from quantizer.core import Options, QuantizeError, allocates, flag, log, readable
from quantizer.formats import Measurements
from quantizer.model import Model, read_model, with_tables, without_towers
from quantizer.planning import FITTED, Plan, Recipe, get_recipe, make_plan, wanted_tables
from quantizer.verification import require_intact

from .naming import default_output
from .unused import unused_options

_NEEDS = {"private": "push", "context": "fit", "sequences": "fit", "kv_dtype": "fit", "usable_memory": "fit"}


def _check_flags(options: Options) -> None:
    for name, needed in _NEEDS.items():
        if getattr(options, name) and not getattr(options, needed):
            raise QuantizeError(f"{flag(name)} only applies with --{needed}")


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
    measured: Measurements | None  # from a file
    output: Path = Path()  # Its default depends on the plan.


@_without_cycle_collection()
def open_job(source: str | Path, scheme: str | None, options: Options) -> Job:
    if scheme is None and not allocates(options):
        raise QuantizeError("choose a scheme with --scheme (`quantize list` shows them), or a size with --fit")
    recipe = FITTED if scheme is None else get_recipe(scheme)
    _check_flags(options)
    require_intact(checkpoint := open_checkpoint(source, options.revision))
    model = read_model(checkpoint, options.family)
    model = without_towers(model) if options.text_only else model
    model = with_tables(model, wanted_tables(model, recipe, options))
    return Job(model, recipe, options, given_measurements(model, options))


@_without_cycle_collection()
def plan_job(job: Job, measured: Measurements | None, told: Collection[str] = ()) -> Plan:
    """Warns of the plan's notes, except those that were `told` already."""
    plan = make_plan(job.model, job.recipe, job.options, measured)
    plan = replace(plan, notes=(*plan.notes, *unused_options(plan, job.options)))
    for note in plan.notes:
        if note not in told:
            log.warning(note)
    return plan


def prepare(source: str | Path, scheme: str | None, output: str | Path | None, options: Options) -> tuple[Job, Plan]:
    """With the plan as far as it is known before calibration."""
    job = open_job(source, scheme, options)
    plan = plan_job(job, job.measured)
    folder = Path(output or default_output(plan, job.options))
    if (shown := readable(str(folder))) != str(folder):
        log.warning(f"{shown} is not UTF-8, and vLLM cannot load a tokenizer from such a path; rename it to serve it")
    return replace(job, output=folder), plan
