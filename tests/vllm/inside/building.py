"""Cases that build a model but never run it, so that they need no kernel and only one of the ranks."""

import os
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@contextmanager
def as_rank(case, number):
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = EngineArgs(**case["engine"]).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.init_distributed_environment(1, 0, f"file://{case['result']}.meeting", 0, "gloo")
        distributed.initialize_model_parallel()
        for group in filter(None, (distributed.parallel_state._TP, distributed.parallel_state._EP)):
            group.world_size = config.parallel_config.tensor_parallel_size
            group.rank_in_group = number % group.world_size
        yield config


def build(config, device, model_config=None):
    from vllm.compilation.backends import set_model_tag
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform

    current_platform.current_device = lambda: device
    is_draft = model_config is not None and model_config is not config.model_config
    with torch.device(device), set_model_tag("eagle_head") if is_draft else nullcontext():
        return initialize_model(config, model_config=model_config)


def our_methods(model):
    methods = {module: getattr(module, "quant_method", None) for module in model.modules()}
    return {module: method for module, method in methods.items() if type(method).__name__.startswith("Packed")}


def storage(tensor):
    return tensor.untyped_storage().data_ptr()


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.read, self.written = set(), set()

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        if not operation.is_view or operation is torch.ops.aten.to.dtype:
            self.read.update(storage(leaf) for leaf in tree_leaves(args) if torch.is_tensor(leaf))
        if operation._schema.is_mutable:
            self.written.add(storage(args[0]))
        return operation(*args, **(kwargs or {}))


def loading(case):
    """Loads the model, and its MTP draft if asked."""
    from vllm.model_executor.model_loader import get_model_loader

    watch, offered, models, unfilled, ours = Watch(), {}, [], [], 0
    with as_rank(case, -1) as config:
        drafts = [config.speculative_config.draft_model_config] if config.speculative_config else []
        for model_config in (config.model_config, *drafts):
            models.append(model := build(config, "cpu", model_config))
            weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
            offered = offered or {name: tensor.clone() for name, tensor in weights}
            empty = {name: value.data for name, value in model.named_parameters() if value.numel()}
            with watch:
                model.load_weights(iter(offered.items()))
            now = dict(model.named_parameters())
            unfilled += [
                name
                for name, old in empty.items()
                if storage(old) not in watch.written and storage(now.get(name, old)) == storage(old)
            ]
            # The plug-in counts its own matrices here.
            for module, method in our_methods(model).items():
                method.process_weights_after_loading(module)
                ours += 1
    unread = [name for name, tensor in offered.items() if storage(tensor) not in watch.read]
    return {"unread": unread, "unfilled": unfilled, "served_by_us": ours}


def memory(case):
    """For each pipeline stage, the bytes of the weights and of the cache for one longest request. None is allocated."""
    from vllm import distributed
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

    weights, specs = [], []
    with as_rank(case, 0) as config:
        pipeline, layers = distributed.get_pp_group(), config.compilation_config.static_forward_context
        pipeline.world_size = config.parallel_config.pipeline_parallel_size
        pipeline.ranks = list(range(pipeline.world_size))
        for stage in pipeline.ranks:
            pipeline.rank = pipeline.rank_in_group = stage
            layers.clear()
            model = build(config, "meta")
            banks = [module for module in model.modules() if hasattr(module, "staged")]
            tensors = {*model.parameters(), *(tensor for bank in banks for tensor in bank.staged.values())}
            weights.append(sum(tensor.nbytes for tensor in tensors))
            if config.model_config.is_hybrid:
                CpuPlatform._align_hybrid_block_size(config, CpuPlatform._find_non_ssm_backends(config)[0])
            specs.append(
                {
                    name: spec
                    for name, layer in layers.items()
                    if isinstance(layer, AttentionLayerBase)
                    and not getattr(layer, "kv_sharing_target_layer_name", None)  # as in vLLM's model runner
                    and (spec := layer.get_kv_cache_spec(config))
                }
            )
        config.cache_config.kv_cache_layout = "BLHNC" if os.environ["MODEL_TYPE"].startswith("deepseek_v4") else "LBHNC"
        groups, builder = planning.get_global_kv_cache_groups(config, specs), get_kv_cache_config_builder(config)
        held = (planning._project_kv_cache_groups_to_worker(groups, own) for own in specs)
        caches = [planning._max_memory_usage_bytes_from_groups(builder, config, own) for own in held]
    return {"stages": [{"weights": own, "kv_cache": cache} for own, cache in zip(weights, caches, strict=True)]}
