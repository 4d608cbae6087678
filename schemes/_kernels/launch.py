"""Where the kernels run."""

import os

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
