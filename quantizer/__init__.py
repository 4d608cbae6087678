"""nibblewise's Python API. What is not named here is private, and may change."""

from ._api import dequantize, perplexity, plan, push, quantize, verify
from ._errors import QuantizeError
from ._options import Options
from ._results import Perplexity, Report, RoleSummary, TensorChoice, Verification
from ._version import VERSION as __version__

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
