"""The public functions. Each imports its job when called, so that `import quantizer` needs no torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .core import (
    Comparison,
    Options,
    Perplexity,
    QuantizeError,
    Report,
    Verification,
    log,
    normalised,
    readable,
    user_errors,
)
from .core.arguments import read_activations


@user_errors()
@normalised
def plan(
    model: str | Path, scheme: str | None = None, output: str | Path | None = None, *, options: Options | None = None
) -> Report:
    """What `quantize` would do, from the headers alone. Writes nothing."""
    from .pipeline.stages import dry_run

    return dry_run(model, scheme, output, options or Options())


@user_errors()
@normalised
def quantize(
    model: str | Path, scheme: str | None = None, output: str | Path | None = None, *, options: Options | None = None
) -> Report:
    """Quantizes a folder, a Hub id or a short name into `output`, by default `<model>-<scheme>`."""
    from .pipeline.stages import run

    return run(model, scheme, output, options or Options())


@user_errors()
@normalised
def verify(folder: str | Path, source: str | Path | None = None, *, device: str | None = None) -> Verification:
    """Checks a checkpoint against itself and, if given, against its source. Damage is returned, not raised."""
    from .verification import verify_folder

    result = verify_folder(Path(folder), source, device)
    if device and source is None:
        return replace(result, notes=(*result.notes, "--device has no effect without --source"))
    return result


@user_errors()
@normalised
def dequantize(
    model: str | Path,
    output: str | Path,
    *,
    dtype: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Path:
    """Writes a plain checkpoint, with the source's names and layout, in `dtype` or else the source's."""
    from .commands.dequantize import run

    return run(model, Path(output), dtype, overwrite, progress)


@user_errors()
@normalised
def perplexity(
    model: str | Path | None = None,
    base: str | Path | None = None,
    *,
    text: str | Path | None = None,
    chunks: int | None = None,
    context: int = 512,
    server: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    record: bool = False,
    progress: bool = False,
    activations: str = "auto",
) -> Perplexity:
    """Perplexity by llama.cpp's protocol and, with a `base`, the KL divergence from it."""
    from .commands import perplexity as job
    from .evaluation import score

    card = job.check_recordable(model) if record else None
    if server is not None and base is None:
        if device or dtype or activations != "auto":
            log.warning("--device, --dtype and --activations have no effect with --server, which runs the model")
        result = job.measure_server(server, model, text, chunks, context, progress)
    elif server is None and model is not None:
        names = [name for name in (model, base) if name is not None]
        tokens, _, passes = job.run_passes(names, text, chunks, context, device, dtype, progress, activations)
        result = score(tokens, *passes)
    else:
        raise QuantizeError("pass --model, or --server without --base: a server gives no full distributions")
    if card:
        job.record(card, result, base, text, context, "auto" if server else activations)
    return result


@user_errors()
@normalised
def compare(
    models: Sequence[str | Path],
    base: str | Path,
    *,
    text: str | Path | None = None,
    chunks: int | None = None,
    context: int = 512,
    device: str | None = None,
    dtype: str | None = None,
    record: bool = False,
    plot: str | Path | None = None,
    progress: bool = False,
) -> Comparison:
    """`perplexity` of each model against one base, which runs once."""
    from .commands import compare as job
    from .commands.perplexity import check_recordable, run_passes
    from .commands.perplexity import record as write_into

    cards = [check_recordable(model) for model in models if record]
    if plot:
        job.check_plot(Path(plot))
    passes = run_passes([*models, base], text, chunks, context, device, dtype, progress)
    found = Comparison(base=readable(str(base)), models=tuple(job.compared(models, *passes)))
    for card, result in zip(cards, found.models, strict=False):
        write_into(card, result, base, text, context)
    if plot:
        job.draw(found, Path(plot))
    return found


@user_errors()
@normalised
def push(folder: str | Path, repo: str, *, private: bool = False, overwrite: bool = False) -> str:
    """Verifies an output, uploads it to the Hub repository `ORG/NAME`, and returns its address."""
    from .publishing.push import push_folder

    return push_folder(Path(folder), repo, private, overwrite)


@user_errors()
def load(folder: str | Path, *, activations: str = "auto", **kwargs: Any) -> Any:
    """A transformers model, whose weights stay packed on a GPU. It takes the arguments of `from_pretrained`."""
    from .inference.loading import load_model

    return load_model(normalised(lambda model: model)(folder), kwargs, read_activations(activations) == "int8")
