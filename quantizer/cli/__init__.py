"""The `quantize` command. Nothing here imports torch until a command needs it."""

from . import subcommands
from .main import main
