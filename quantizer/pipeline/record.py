"""What an output says about the run that made it."""

import hashlib
import json
from pathlib import Path
from typing import Any

from model_registry import compress
from quantizer.checkpoint import read_manifest, side_files
from quantizer.core import Options, Report, allocates, flag, readable, shell_path, shell_word
from quantizer.formats import CARD, KERNELS, SOURCE_CARD, Run, Source, Stack, digest
from quantizer.planning import FITTED, Plan, spell
from quantizer.publishing.card import model_card
from quantizer.writer import build_wheel

from .job import Job
from .naming import scheme_label

_MEASURED_FILES = ("calibrate_text", "statistics", "imatrix")
_FILES = {"family", *_MEASURED_FILES}
_SHAPING = (
    *("set", "exclude", "text_only", "codebook", "keep_experts"),
    *("importance", "layout", "family", "shard_size", "calibrate", "calibrate_text", "statistics", "imatrix"),
    *("quick", "fit", "context", "sequences", "kv_dtype", "usable_memory", "target_size", "target_bits"),
)


def shaping_options(options: Options) -> dict[str, Any]:
    """Those that the output depends on and that are not at their default, as JSON, with no path of this machine."""
    names = (*_SHAPING, *(("tp", "expert_parallel") if allocates(options) else ()))
    given = {name: value for name in names if (value := getattr(options, name)) and value != getattr(Options(), name)}
    if isinstance(texts := given.get("calibrate_text"), tuple):
        given["calibrate_text"] = f"{len(texts)} strings"
    given |= {name: Path(given[name]).name for name in given.keys() & _FILES}
    return dict(json.loads(json.dumps(given)))


def command_line(job: Job) -> str:
    store = job.model.checkpoint.store
    words = ["quantize --model", shell_path(store.repo or store.name)]
    words += ["--revision", shell_word(store.revision)] if store.revision else []
    words += [] if job.recipe is FITTED else ["--scheme", shell_word(job.recipe.name)]
    for name, value in shaping_options(job.options).items():
        if name == "codebook":
            words.append(f"--codebook={','.join(map(str, value))}")
        elif name in ("set", "exclude"):
            words += [f"{flag(name)} {shell_word(f'{own}={value[own]}' if name == 'set' else own)}" for own in value]
        elif value is True:
            words.append(flag(name))
        else:
            text = spell(value) if name == "keep_experts" else str(value)
            words += [flag(name), shell_path(text) if name in _FILES else shell_word(text)]
    return " ".join(words)


def identity(job: Job, plan: Plan, device_kind: str) -> dict[str, str]:
    """What the output's bytes depend on, each under the words that name it to the user."""
    # The calibrator vouches for its text, which may be a pipe.
    files = filter(None, (job.options.statistics, job.options.imatrix))
    contents = [b"".join(shard.header for shard in plan.shards), *(Path(f).read_bytes() for f in files)]
    hashes = [hashlib.sha256(content).hexdigest() for content in contents]
    # The repr of a long pattern is cut short.
    family = json.dumps(vars(job.model.family), default=lambda value: getattr(value, "pattern", repr(value)))
    return {
        "the source": job.model.checkpoint.stamp(),
        "the family's description": digest(family),
        "an option": digest([job.recipe.name, shaping_options(job.options), plan.config, hashes]),
        "the kind of device": device_kind,
    }


def run_record(job: Job, plan: Plan, report: Report) -> Run:
    store = job.model.checkpoint.store
    return Run(
        source=Source(name=readable(store.name), repo=store.repo, revision=store.revision),
        layers=job.model.checkpoint.sizes.layers,
        command=command_line(job),
        options=shaping_options(job.options),
        scheme=scheme_label(plan, job.options),
        layout=report.layout,
        output_bytes=report.output_bytes,
        bits_per_weight=round(report.bits_per_weight, 4),
        relative_mse=report.relative_mse,
        roles=report.roles,
        worst=report.worst,
        tensor_parallel=report.tensor_parallel,
        serve_flags=plan.serve_flags,
        serve_variables=plan.fit.serve_variables,
        left_out=tuple(compress(plan.model.left_out)),
    )


def accompanying_files(job: Job, plan: Plan, record: Run) -> dict[str, Path | bytes]:
    """The source's other files, the model card and, for the plug-in, the wheel."""
    copied = {file: job.model.checkpoint.store.path(file) for file in side_files(job.model.checkpoint).copied}
    if source_card := copied.pop(CARD, None):
        copied.setdefault(SOURCE_CARD, source_card)
    files: dict[str, Path | bytes] = {
        **copied,
        CARD: model_card(record, source_card.read_bytes() if source_card else None),
    }
    if plan.layout.needs_plugin:
        name, wheel = build_wheel()
        files[f"{KERNELS}/{name}"] = wheel
    return files


def all_stacks(plan: Plan) -> dict[str, Stack]:
    """With those that an earlier run cut, if the source is an output of ours."""
    earlier = read_manifest(plan.model.checkpoint.store)
    return {**(earlier.stacks if earlier else {}), **plan.conversion.stacks}
