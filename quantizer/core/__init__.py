"""Errors, options, results and small helpers. Every other part may import these."""

from .arguments import normalised
from .crc import crc32, file_checksum, join
from .errors import BadWeights, QuantizeError, user_errors
from .files import OpenFiles, Placed, sync_file, transfer, write_durably
from .messages import log, natural_key, parse_size, progress_bar, readable, shell_path, shell_word, size, some, table
from .options import Options, allocates, calibrates, flag
from .results import CalibrationCost, Compared, Comparison, Perplexity, Report, RoleSummary, TensorChoice, Verification
from .summary import unknown_share, worst_lines
from .version import VERSION
