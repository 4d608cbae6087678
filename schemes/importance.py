"""From the mean squares of inputs to what the search uses."""

import torch
from torch import Tensor

FLOOR = 0.01  # of the median


def floored(power: Tensor) -> Tensor:
    """Scaled to a mean of 1, with a floor: no column may be given up on the word of an estimate."""
    scaled = power / power.max().clamp(min=torch.finfo(torch.float32).tiny)
    typical = torch.maximum(scaled.median(), scaled.mean() * 1e-4).clamp(min=1e-20)
    lifted = scaled.clamp(min=typical * FLOOR)
    return lifted / lifted.mean()


def balance_for(importance: Tensor, column_power: Tensor) -> Tensor:
    """The factors that minimise output error once rotation has spread the error evenly."""
    factors = (floored(importance) / floored(column_power)) ** 0.25
    # Never below 1, so that dividing an activation by one cannot overflow float16.
    return (factors / factors.min()).clamp_(max=256).half()
