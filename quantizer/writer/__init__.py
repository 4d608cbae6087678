"""Builds an output folder so that it is either visibly unfinished or whole."""

from .checksums import file_checksum
from .finish import write_side_files
from .journal import UnitResult
from .shard_writer import ShardWriter, Write, as_bytes
from .shards import open_shards
from .staging import Staging, check_output
from .wheel import build_wheel
