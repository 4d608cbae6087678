"""Where the kernels run."""

from functools import cache

import torch

from schemes.backends import INTERPRETED

from .architectures import Architecture, architecture_named


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" or INTERPRETED


@cache
def architecture(device: torch.device) -> Architecture:
    if device.type != "cuda":
        return architecture_named("cpu")
    card = torch.cuda.get_device_properties(device)
    return architecture_named(
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
    )


@cache
def vendor(device: torch.device) -> str:
    """Whose instructions the kernels may use by name."""
    if INTERPRETED or device.type != "cuda":
        return "none"
    if torch.version.hip:
        return "amd"
    return "nvidia" if torch.cuda.get_device_capability(device) >= (8, 0) else "none"


@cache
def has_wgmma(device: torch.device) -> bool:
    """Hopper's MMA, which a warpgroup of four warps shares."""
    return architecture(device).name == "sm90"


@cache
def has_pdl(device: torch.device) -> bool:
    return vendor(device) == "nvidia" and torch.cuda.get_device_capability(device) >= (9, 0)


@cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
