"""A checkpoint read through its family: fused groups and parallel geometry."""

from .architecture import decoder_of, empty_model, model_class, routes
from .assignment import Assignment, Schemes
from .gaps import find_gaps
from .misfits import check_sizes, find_misfits
from .model import Group, Member, Model, read_model
from .parallel import Splits, expert_count, parallel_flags, rank_shape, split_fault
from .plain import plain_tensors, with_quantization
from .reading import Reading, read_tensors
from .tables import TEXT_ONLY, has_tied_tables, head_of, tables_of, with_tables, without_towers
from .tracing import is_transposed_linear
