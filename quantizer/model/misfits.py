"""Finds the tensors whose shapes are not those that config.json gives."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import NamedTuple

from model_registry import Shapes, Size, is_mtp_module, needs_a_head, ranges
from quantizer.core import QuantizeError, some

from .orientation import first_matrix
from .reading import Reading

_Expectation = tuple[str, tuple[Size, ...], tuple[int, ...]]  # the layer, the sizes expected, the shape found


class Misfit(NamedTuple):
    message: str
    fatal: bool  # No server could load a quantized copy.
    suspect: bool  # Only an unusual model explains it; an edit of the config is more likely.


class _Axis(NamedTuple):
    tensors: list[str]
    prefix: str
    size: Size
    length: int


def check_sizes(reading: Reading, chosen: Collection[str], described: bool) -> list[str]:
    """Refuses a model that would be misread, and returns warnings. The user's own family file is believed."""
    misfits, tensors = find_misfits(reading, chosen), reading.checkpoint.tensors
    if described:
        return [misfit.message for misfit in misfits]
    for name, orientation in reading.stacks.items():
        if orientation.doubt and (name in chosen or not tensors[name].is_plain):
            raise QuantizeError(
                f"{name} has the shape {list(tensors[name].shape)}, and {orientation.doubt}; pass a --family file "
                "whose rule for it sets `split` and `transposed` (docs/families.md)"
            )
    if fatal := next((misfit for misfit in misfits if misfit.fatal), None):
        raise QuantizeError(
            f"{fatal.message}; restore the config that came with these weights or, if the model really is so, "
            "pass a --family file (`quantize inspect MODEL --draft` writes one)"
        )
    return [misfit.message for misfit in misfits]


def find_misfits(reading: Reading, chosen: Collection[str] = ()) -> list[Misfit]:
    """`chosen` names the plain tensors that are about to be quantized."""
    axes, transposed = list[_Axis](), list[str]()
    for (prefix, sizes, shape), names in _expectations(reading).items():
        if len(shape) == 2 and not all(map(Size.admits, sizes, shape)) and all(map(Size.admits, sizes, shape[::-1])):
            transposed += names
        else:
            axes += [_Axis(names, prefix, *pair) for pair in zip(sizes, shape, strict=True) if pair[0].lengths]
    misfits = [*_wrong_lengths(axes, reading.is_stock), *_wrong_parts(reading)]
    if transposed:
        fatal = any(name in chosen or not reading.checkpoint.tensors[name].is_plain for name in transposed)
        message = f"by the sizes in config.json, {some(transposed, 3)} is transposed: [in_features, out_features]"
        misfits.append(Misfit(message, fatal, reading.is_stock))
    return misfits


def _expectations(reading: Reading) -> dict[_Expectation, list[str]]:
    shapes_in, alike = cache(partial(Shapes, reading.checkpoint.sizes)), defaultdict(list)
    found: dict[_Expectation, list[str]] = defaultdict(list)
    for name, target in reading.targets.items():
        if not name.endswith(".bias"):
            kind = target.place.rest if target.expert is None else ""
            alike[target.place.prefix, target.rule, kind, reading.checkpoint.tensors[name].shape].append(name)
    for (prefix, rule, _, shape), names in alike.items():
        target = reading.targets[names[0]]
        shapes = shapes_in(target.place.layer if target.place.stack == "layers" else -1)
        sizes = shapes.of(target, names[0])
        if orientation := reading.stacks.get(names[0]):
            rows, columns = shapes.of(first_matrix(target, reading.classify), "") or (Size(), Size())
            sizes = shapes.experts, *(rows.times(len(rule.split)), columns)[:: -1 if orientation.stored else 1]
        elif rule.inputs_first and reading.checkpoint.tensors[names[0]].is_plain:
            sizes = sizes[::-1]
        if len(sizes) == len(shape) and all(shape):
            found[prefix, sizes, shape] += names
    return found


def _wrong_lengths(axes: list[_Axis], is_stock: bool) -> Iterator[Misfit]:
    agreeing, wrong = defaultdict[str, set[str]](set), defaultdict[str, list[_Axis]](list)
    for axis in axes:
        if axis.size.admits(axis.length):
            agreeing[axis.size.setting].add(axis.prefix)
        else:
            wrong[axis.size.setting].append(axis)
    for setting, own in wrong.items():
        size, length = own[0].size, own[0].length
        names = {name for axis in own if (axis.size, axis.length) == (size, length) for name in axis.tensors}
        # Whole layers that differ from the rest may have been pruned, under a setting that we do not know.
        layers = agreeing[setting]
        suspect = not layers or (is_stock and any(axis.prefix in layers for axis in own))
        if not (suspect or is_stock or size.firm):
            continue
        padded = size.may_be_padded and all(axis.length > max(size.lengths) for axis in own)
        given = " or ".join(map(str, sorted(size.lengths)))
        message = f"by {setting} in config.json, {some(names, 3)} should have an axis of {given}, not {length}"
        yield Misfit(message, is_stock and suspect and size.firm and not padded, suspect and (is_stock or not padded))


def _wrong_parts(reading: Reading) -> Iterator[Misfit]:
    config, targets = reading.checkpoint.sizes, reading.targets.values()
    beyond = {t.place.layer for t in targets if t.role == "mtp" and t.place.stack == "layers"}
    drafts = config.count("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers") or 0
    beyond -= {t.place.layer for t in targets if is_mtp_module(t)}
    if beyond := {layer for layer in beyond if layer >= (config.layers or 0) + drafts}:
        message = f"config.json announces {config.layers} layers, but there are also layers {ranges(beyond)}"
        yield Misfit(message, False, reading.is_stock)
    if needs_a_head(config) and reading.is_stock and not any(t.role in ("head", "unknown") for t in targets):
        yield Misfit("config.json does not tie the head to the embedding, and there is no head", False, True)
