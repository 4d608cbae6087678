"""nibblewise's Python API. What is not named here is private, and may change."""

from .api import compare, dequantize, load, perplexity, plan, push, quantize, verify
from .core import VERSION as __version__
from .core import (
    Compared,
    Comparison,
    Options,
    Perplexity,
    QuantizeError,
    Report,
    RoleSummary,
    TensorChoice,
    Verification,
)

__all__ = [
    "Compared",
    "Comparison",
    "Options",
    "Perplexity",
    "QuantizeError",
    "Report",
    "RoleSummary",
    "TensorChoice",
    "Verification",
    "__version__",
    "compare",
    "dequantize",
    "load",
    "perplexity",
    "plan",
    "push",
    "quantize",
    "verify",
]
