"""The `quantize` command. Nothing here imports torch until a command needs it."""

from . import checkpoints, listing, perplexity
from .main import main
