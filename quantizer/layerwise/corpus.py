"""Streams the text of a plain or JSONL file. It is read once, so it may be a pipe, and of any size."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from quantizer.core import QuantizeError, log, some

from .chat import ChatTemplate

MAX_LINE = 1 << 24  # characters; a longer line of plain text comes in parts
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Corpus(NamedTuple):
    pieces: Iterator[str]
    # In records, as in transformers, a special token's spelling stands for that token.
    has_special_tokens: bool


def read_corpus(stream: "io.BufferedReader[Any]", name: str, template: ChatTemplate) -> Corpus:
    lines, head = _lines(stream, name), []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    try:
        first = json.loads(head[-1] if head else "")
    except (ValueError, RecursionError):
        first = None
    is_record = isinstance(first, dict) and first.keys() & {"text", "messages"}
    if is_record or PurePath(name).suffix.lower() in _JSON_SUFFIXES:
        return Corpus(_records(itertools.chain(head, lines), name, template), True)
    if first and isinstance(first, dict | list):
        log.warning(f"{name} starts with JSON that has no `text` or `messages`, so it is read as plain text")
    return Corpus(itertools.chain(head, lines), False)


def _lines(stream: "io.BufferedReader[Any]", name: str) -> Iterator[str]:
    """Without a byte-order mark or Windows line ends."""
    encoding = "utf-16" if stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    with io.TextIOWrapper(stream, encoding, "surrogateescape", newline="\n") as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), 1):
                if not line.isascii() and _UNDECODED.search(line):
                    raise QuantizeError(f"{name} is not UTF-8 text (line {number}); save it as UTF-8")
                if "\0" in line:
                    raise QuantizeError(
                        f"{name} holds NUL characters (line {number}), as binary data or UTF-16 without a byte-order "
                        "mark does; save it as UTF-8 text without them"
                    )
                yield line.replace("\r\n", "\n")
        except UnicodeError:
            raise QuantizeError(f"{name} is not UTF-8 text; save it as UTF-8") from None


def _records(lines: Iterable[str], name: str, template: ChatTemplate) -> Iterator[str]:
    gap = ""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            text, is_chat = _text_of([] if line.lstrip()[0] == "[" else json.loads(line), template)
            text.encode()  # An escape can spell half a character, which no tokenizer takes.
        except (ValueError, RecursionError) as error:
            cause = f"no JSON record ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
            cause = f"above the limit of {MAX_LINE:,} characters" if len(line) == MAX_LINE else cause
            raise QuantizeError(
                f'{name}, line {number}: {cause}; give each line one {{"text": ...}} or {{"messages": [...]}}, '
                "or pass plain text in a .txt file"
            ) from None
        if text:
            yield gap + text.replace("\r\n", "\n")
            gap = "" if is_chat else "\n\n"  # A template ends its own turns.


def _text_of(record: Any, template: ChatTemplate) -> tuple[str, bool]:
    if not isinstance(record, dict):
        raise ValueError("no JSON object (`jq -c '.[]'` turns an array into lines)")
    if record.get("messages"):
        return template.render(record["messages"], record.get("tools")), True
    if not isinstance(record.get("text"), str):
        raise ValueError(f"no `messages`, and no string as `text`, among its keys ({some(record)})")
    return record["text"], False


def blocks(pieces: Iterable[str], size: int) -> Iterator[str]:
    """Of `size` characters, but for the last, which lacks the final newline."""
    rest = ""
    for piece in pieces:
        rest += piece
        whole = max(len(rest) - 1, 0) // size * size
        yield from (rest[start : start + size] for start in range(0, whole, size))
        rest = rest[whole:]
    yield rest.removesuffix("\n")
