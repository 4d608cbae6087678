"""Builds an output folder so that it is either visibly unfinished or whole."""

from .journal import UnitResult
from .output import check_disk, open_shards, write_side_files
from .shard_writer import ShardWriter, Write, as_bytes
from .staging import Staging, check_output
from .wheel import build_wheel
