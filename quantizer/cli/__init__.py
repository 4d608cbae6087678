"""The `quantize` command. Nothing here imports torch until a command needs it."""

from . import checkpoints, listing, perplexity
from .main import main

__all__ = ["main"]

for _command in (
    checkpoints.verify,
    checkpoints.dequantize,
    checkpoints.push,
    checkpoints.tune,
    listing.inspect,
    listing.list_command,
    perplexity.perplexity,
):
    main.add_command(_command)
