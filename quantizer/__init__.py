"""nibblewise's Python API. What is not named here is private, and may change."""

from .api import dequantize, perplexity, plan, push, quantize, verify
from .core import VERSION as __version__
from .core import Options, Perplexity, QuantizeError, Report, RoleSummary, TensorChoice, Verification

__all__ = [
    "Options",
    "Perplexity",
    "QuantizeError",
    "Report",
    "RoleSummary",
    "TensorChoice",
    "Verification",
    "__version__",
    "dequantize",
    "perplexity",
    "plan",
    "push",
    "quantize",
    "verify",
]
