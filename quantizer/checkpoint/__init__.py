"""A checkpoint, in a folder or on the Hub, seen as logical tensors."""

from .checkpoint import Checkpoint, open_checkpoint, open_store, read_json, read_manifest
from .detection import module_matcher, quantization_config
from .header import BITS, DTYPE_NAMES, DTYPES, FLOATS, Stored
from .integrity import IF_ON_PURPOSE
from .mlx import is_mlx
from .reader import CPU, Arena, Reader, aligned, matrices_of, row_runs
from .side_files import side_files
from .stacks import Restored, read_restored, restore, split
from .store import Folder, Store
from .tensors import Logical, Matrix
