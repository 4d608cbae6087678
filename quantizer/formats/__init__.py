"""Our own versioned files, each with its schema. docs/formats.md describes them."""

from .documents import digest, json_bytes, parse_json, refuse_lfs_pointer
from .manifest import (
    UNQUANTIZED,
    Manifest,
    Run,
    ShardChecksums,
    Source,
    Stack,
    pack_checksums,
    parse_manifest,
    unpack_checksums,
)
from .names import CARD, CONFIG, INDEX, KERNELS, MANIFEST, SOURCE_CARD, TUNING
from .plugin_config import (
    NEEDS_PACKAGE,
    PLUGIN_METHOD,
    WEIGHTS_KEY,
    PluginConfig,
    ServedTable,
    ServerNames,
    plugin_entry,
    plugin_suffix,
    read_plugin_config,
    rows_can_be_reordered,
)
from .statistics import Measurements, read_measurements
from .tuning import add_tuning, read_tuning, tuned_for_this_card
