"""What a checkpoint's tensor is. Families are data: see docs/families.md. There is no Python API here."""

from .attention import layer_heads
from .classifier import Classifier, Locator, Target, module_name
from .config import ModelConfig
from .derivation import Description, Evidence, derive_family
from .draft import draft_family
from .family import (
    DERIVED,
    Family,
    all_families,
    build_family,
    built_in,
    extended,
    find_family,
    hub_id,
    load_family,
    named_family,
)
from .kv_cache import KV_BYTES, KvCache, Workload
from .parallel import can_be_pipelined, divided_counts, needs_an_expert_a_rank, stage_holds
from .patterns import compress, expand, ranges
from .quirks import (
    KEPT_ENCODED,
    MLX_SHIFTED,
    MLX_TURNED,
    SGLANG_DRAFT,
    TRANSFORMERS_WRAPPERS,
    UNNAMED,
    UNSERVED,
    USED_BY_WEIGHT,
    is_draft_table,
    is_reordered,
    is_tower,
    llama_cpp_names,
    needs_bos,
    padded_rows,
    sglang_finds_quark_block_scales,
    stock_vllm_quantizes_head,
    text_only_config,
    unpadded_expert_width,
    usual_name,
    why_not_quantized,
)
from .rules import ANY_BLOCK, ATTENTION, FEED_FORWARD, ROLES, TABLES, RegistryError, Rule
from .schema import MAX_DEPTH, check_depth, validate
from .settings import defining_settings
from .shapes import Shapes, Size, is_mtp_module, is_tied, needs_a_head

__all__: list[str] = []
