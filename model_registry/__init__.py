"""What a checkpoint's tensor is. Families are data: see docs/families.md. There is no Python API here."""

from .attention import layer_heads
from .classifier import Classifier, Locator, Target, module_name
from .config import ModelConfig
from .draft import draft_family
from .family import Family, all_families, built_in, find_family, hub_id, load_family
from .kv_cache import KV_BYTES, KvCache, Workload
from .parallel import divided_counts, needs_an_expert_a_rank
from .patterns import compress, expand, ranges
from .quirks import (
    MLX_SHIFTED,
    MLX_TURNED,
    SGLANG_DRAFT,
    TRANSFORMERS_WRAPPERS,
    llama_cpp_names,
    padded_rows,
    sglang_finds_quark_block_scales,
    unpadded_expert_width,
)
from .rules import ATTENTION, FEED_FORWARD, ROLES, RegistryError
from .schema import MAX_DEPTH, check_depth, validate
from .settings import defining_settings
from .shapes import Shapes, Size, is_mtp_module, is_tied, needs_a_head

__all__: list[str] = []
