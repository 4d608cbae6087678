"""Reads and writes JSON, and checks a versioned document against its schema."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from model_registry import MAX_DEPTH, check_depth, validate
from quantizer.core import QuantizeError

Document = TypeVar("Document")
MAX_VALUES = 3_000_000


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]} appears twice")
    return result


def refuse_lfs_pointer(data: bytes, file: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise QuantizeError(f"{file} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")


def parse_json(data: bytes, file: str, unique_keys: bool = False) -> dict[str, Any]:
    refuse_lfs_pointer(data, file)
    # Three bytes of JSON can take a hundred in memory, so a limit on the size is not enough.
    if sum(map(data.count, b",[{")) > MAX_VALUES:
        raise QuantizeError(f"{file} is above the limit of {MAX_VALUES:,} JSON values; download it again")
    try:
        parsed = json.loads(data, object_pairs_hook=_refuse_duplicates if unique_keys else None)
        check_depth(parsed)
    except RecursionError:
        raise QuantizeError(f"{file} is nested too deeply (the limit is {MAX_DEPTH}); download it again") from None
    except ValueError as error:
        raise QuantizeError(f"{file} holds invalid JSON ({error}); mend it or download it again") from None
    if not isinstance(parsed, dict):
        raise QuantizeError(f"{file} must hold a JSON object; mend it or download it again")
    return parsed


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def checked(kind: type[Document], raw: Mapping[str, Any], name: str, newest: int, remedy: str) -> Document:
    if (version := raw.get("format_version")) not in range(1, newest + 1):
        raise QuantizeError(
            f"{name} has format_version {version!r}, and this nibblewise reads up to {newest}; upgrade it, for "
            "instance from the wheel in the model's kernels/ folder"
        )
    try:
        return validate(kind, raw)
    except ValueError as error:
        raise QuantizeError(f"{name} is damaged ({error}); {remedy}") from error
