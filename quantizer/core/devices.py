"""What `--device` stands for."""

import os
import re

import torch

from .errors import QuantizeError
from .messages import log


def parse_devices(text: str | None) -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    word = text or ("cuda" if count else "cpu")
    if word == "cpu" or (word == "all" and not count):
        return [torch.device("cpu")]
    match = re.fullmatch(r"all|cuda(?::(\d{1,3}(?:,(?:cuda:)?\d{1,3})*))?", word)
    if not match:
        raise QuantizeError(
            f"unknown device {text!r}; choose cpu, cuda, cuda:N, cuda:0,2 or all (AMD cards count as cuda)"
        )
    numbers = list(range(count)) if word == "all" else [int(n) for n in re.findall(r"\d+", match[1] or "0")]
    if max(numbers) >= count:
        raise QuantizeError(
            f"--device {text}: torch sees {count or 'no'} GPU here; pass --device cpu, or install a GPU build of torch"
        )
    return [torch.device("cuda", number) for number in numbers]


def one_device(text: str | None) -> torch.device:
    first, *others = parse_devices(text)
    if others or (text == "all" and first.type == "cpu"):
        log.warning(f"--device {text}: this command runs on one device, so it uses {first}")
    return first


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def device_kind(device: str) -> str:
    """Bytes are the same among devices of one kind."""
    return "cpu" if device == "cpu" else torch.cuda.get_device_name(device)
