"""nibblewise's Python API. What is not named here is private, and may change."""

from .api import dequantize, perplexity, plan, push, quantize, verify
from .core.errors import QuantizeError
from .core.options import Options
from .core.results import Perplexity, Report, RoleSummary, TensorChoice, Verification
from .core.version import VERSION as __version__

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
