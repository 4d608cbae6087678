"""The `quantize` command. Nothing here imports torch until a command needs it."""

from . import checkpoints, listing
from .main import main

__all__ = ["main"]

for _command in (checkpoints.verify, checkpoints.dequantize, listing.list_command):
    main.add_command(_command)
