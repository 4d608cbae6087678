"""Plain torch for the compiled CPU operations that vLLM's CUDA wheel lacks.

Config parsing, model classes, loaders, sharding, routing and scheduling stay vLLM's own. The folder beside this
file makes vLLM load it in every process.
"""

import os

import torch
import torch.nn.functional as F


def find_slots(query_starts, positions, block_table, slots, block_size):
    lengths = query_starts.diff().long()
    requests, count = torch.arange(len(lengths)).repeat_interleave(lengths), int(lengths.sum())
    blocks, within = positions[:count] // block_size, positions[:count] % block_size
    slots[:count] = block_table[requests, blocks].long() * block_size + within


def store_in_cache(keys, values, key_cache, value_cache, slots, *_):
    (tokens,), block_size = (slots >= 0).nonzero(as_tuple=True), key_cache.shape[2]
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[slots[tokens] // block_size, :, slots[tokens] % block_size] = new[tokens]


def attend(
    queries, key_cache, value_cache, out, query_starts, lengths, scale, _causal, alibi, window, table, cap, *rest
):
    assert not cap and rest[1] is None, "soft caps and sinks have no stand-in"
    for request, length in enumerate(lengths.tolist()):
        own, positions = slice(*query_starts[request : request + 2].tolist()), torch.arange(length)
        where = table[request, positions // key_cache.shape[2]].long(), slice(None), positions % key_cache.shape[2]
        q = queries[own].float()
        k, v = (
            cache[where].float().repeat_interleave(q.shape[1] // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        age = positions[length - len(q) :, None] - positions
        hidden = (age < 0) | (age >= window) if window > 0 else age < 0
        bias = 0 if alibi is None else alibi[:, None, None] * age
        chances = (torch.einsum("qhd,khd->hqk", q, k) * scale - bias).masked_fill(hidden, -torch.inf).softmax(-1)
        out[own] = torch.einsum("hqk,khd->qhd", chances, v)


def mix_experts(x, routing, chosen, experts):
    """`experts` has each one's gate-and-up and down matrices, by its number."""
    total = torch.zeros(x.shape)
    for number, (gate_up, down) in experts.items():
        gate, up = F.linear(x.float(), gate_up.float()).chunk(2, -1)
        total += F.linear(F.silu(gate) * up, down.float()) * (routing * (chosen == number)).sum(1, keepdim=True)
    return total.to(x.dtype)


def unquantized_experts(out, x, gate_up, down, _gate_up_bias, _down_bias, routing, chosen, _skip, activation, _isa):
    assert activation == "silu"
    out.copy_(mix_experts(x, routing, chosen, dict(enumerate(zip(gate_up, down, strict=True)))))


def _route_sigmoid_as_one_group():
    """The CPU router takes sigmoid scores only with groups."""
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

    stock = CPURouter._compute_routing

    def compute(router, *args, **kwargs):
        if router.scoring_func == "sigmoid" and not router.use_grouped_topk:
            vars(router).update(use_grouped_topk=True, num_expert_group=1, topk_group=1)
        return stock(router, *args, **kwargs)

    CPURouter._compute_routing = compute


def _warm_up_a_pipeline():
    """The first run allocates what passes between stages, and without compilation the CPU's worker skips it."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    stock = CPUWorker.determine_available_memory

    def determine_available_memory(worker):
        worker.model_runner._dummy_run(1)
        return stock(worker)

    CPUWorker.determine_available_memory = determine_available_memory


def _name_absent_operations():
    """Some modules look up a compiled operation when they are built, even if they then run plain torch."""

    def absent(*_):
        raise NotImplementedError("a compiled operation of vLLM has no stand-in")

    gated = ("gelu_tanh_and_mul", "gelu_and_mul", "silu_and_mul", "silu_and_mul_with_clamp", "situ_and_mul")
    for name in (*gated, "gelu_new"):
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, absent)


def install():
    _name_absent_operations()
    if os.environ.get("STAND_IN_FOR_GPU_LIBRARIES"):
        import absent_libraries

        absent_libraries.install()
    if os.environ.get("STAND_IN_FOR_STOCK_KERNELS"):
        import stock_kernels

        stock_kernels.install()
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    operations = torch.ops._C
    operations.init_cpu_memory_env = operations.get_scheduler_metadata = lambda *_: None
    operations.compute_slot_mapping_kernel_impl, operations.cpu_attn_reshape_and_cache = find_slots, store_in_cache
    operations.cpu_attention_with_kv_cache, operations.cpu_fused_moe = attend, unquantized_experts
    operations.prepack_moe_weight = lambda source, target, _isa: target.copy_(source)
    operations.greedy_argmax = operations.fused_gumbel_argmax = lambda logits, *_: logits.argmax(-1).flatten()
    _route_sigmoid_as_one_group()
    if "VLLM_PP_LAYER_PARTITION" in os.environ:
        _warm_up_a_pipeline()
    if family := os.environ.get("STAND_IN_FOR_ATTENTION"):
        import special_attention

        getattr(special_attention, f"install_{family}")()
