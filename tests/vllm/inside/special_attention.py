"""Plain torch for the compiled attention of Qwen3.5 and MiniMax-M3. Each serves one request at a time."""

import sys
import types

import torch
import torch.nn.functional as F


def gates(A_log, a, b, dt_bias):
    return (-A_log.float().exp() * F.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def delta_rule(q, k, v, decay, beta, state):
    """Everything has a leading axis of one request; `state` is [heads, keys, values], and is updated."""
    q, k = (F.normalize(x[0].float(), dim=-1).repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    outputs = []
    for t in range(len(q)):
        state *= decay[0, t].exp()[:, None, None]
        surprise = (v[0, t] - torch.einsum("hk,hkv->hv", k[t], state.float())) * beta[0, t, :, None]
        state += k[t, :, :, None] * surprise[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state.float()) * q.shape[-1] ** -0.5)
    return torch.stack(outputs)[None].to(v.dtype)


def delta_prefill(q, k, v, decay, beta, states, _final, _starts, _head_first, _normalize, slots, _epsilon):
    return delta_rule(q, k, v, decay, beta, states[int(slots)]), states


def delta_decode(A_log, dt_bias, q, k, v, a, b, states, slots, *_):
    return delta_rule(q, k, v, *gates(A_log, a, b, dt_bias), states[int(slots)])


def convolution_step(x, states, weight, bias, activation, slots, *_):
    window = torch.cat([states[int(slots)], x[0, :, None]], 1)
    states[int(slots)] = window[:, 1:]
    mixed = (window.float() * weight).sum(1) + (0 if bias is None else bias)
    return (F.silu(mixed) if activation else mixed)[None].to(x.dtype)


def offset_norm(x, weight, epsilon):
    return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), epsilon).to(x.dtype)


def add_and_offset_norm(x, residual, weight, epsilon):
    x.copy_(offset_norm(residual.add_(x), weight, epsilon))


def norm_and_rotate(qkv, q_gain, k_gain, angles, positions, heads, kv_heads, width, epsilon, *_, **__):
    cos, sin = angles[positions, None].chunk(2, -1)
    q, k = qkv.view(len(qkv), -1, len(q_gain))[:, : heads + kv_heads].split([heads, kv_heads], 1)
    for x, gain in ((q, q_gain), (k, k_gain)):
        first, second = x.copy_(offset_norm(x, gain, epsilon))[..., :width].chunk(2, -1)
        x[..., :width] = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def sparse_attention(layer, positions, hidden_states):
    """A short request fits in the one block that is always chosen, so the index has no say."""
    qkv, counts = layer.qkv_proj(hidden_states)[0], (layer.num_heads, layer.num_kv_heads)
    gains, rotary = (layer.q_norm.weight, layer.k_norm.weight), layer.rotary_emb
    norm_and_rotate(
        qkv, *gains, rotary.cos_sin_cache, positions, *counts, rotary.rotary_dim, layer.q_norm.variance_epsilon
    )
    heads = qkv.view(len(qkv), -1, layer.head_dim).transpose(0, 1)
    layer.seen = torch.cat([layer.seen, heads], 1) if positions[0] else heads
    _, k, v = layer.seen[: counts[0] + 2 * counts[1]].split([*counts, counts[1]])
    visible = positions[:, None] >= torch.arange(k.shape[1])
    mixed = F.scaled_dot_product_attention(heads[: counts[0]], k, v, visible, enable_gqa=True)
    return layer.o_proj(mixed.transpose(0, 1).flatten(1))[0]


def install_qwen3_5():
    operations = torch.ops._C
    operations.fused_gdn_gating_cpu, operations.chunk_gated_delta_rule_cpu = gates, delta_prefill
    operations.fused_sigmoid_gating_delta_rule_update_cpu = delta_decode
    operations.causal_conv1d_update_cpu_vec = convolution_step
    torch.cpu._is_avx512_bf16_supported = lambda: False  # That path is compiled throughout.


def install_minimax_m3():
    import absent_libraries
    from vllm import _custom_ops

    absent_libraries.accept_sparse_attention()
    from vllm.models.minimax_m3.nvidia.model import MiniMaxM3SparseAttention

    norms = sys.modules["flashinfer.norm"] = types.ModuleType("flashinfer.norm")
    norms.gemma_rmsnorm, norms.gemma_fused_add_rmsnorm = offset_norm, add_and_offset_norm
    _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert = norm_and_rotate
    MiniMaxM3SparseAttention.forward = sparse_attention


def scan_step(state, x, dt, A, B, C, D):
    """One token of Mamba-2. `state` is [heads, head size, state size], and is updated."""
    B, C = (value.repeat_interleave(len(x) // len(value), 0)[:, None] for value in (B, C))
    state.mul_((dt * A).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * B)
    return (state * C).sum(2) + D[:, None] * x


def scan_prefill(out, states, x, dt, A, B, C, D, _gate, _starts):
    for t in range(len(x)):
        out[t] = scan_step(states[0], x[t], dt[t], A, B[t], C[t], D)


def scan_decode(states, x, dt, A, B, C, D, _gate, dt_bias, _softplus, slots, _targets, _null, out, *_):
    dt = F.softplus(dt[0, :, 0] + dt_bias[:, 0])
    out[0] = scan_step(states[int(slots)], x[0], dt, A[:, 0, 0], B[0], C[0], D[:, 0])


def install_mamba():
    from vllm.model_executor.layers.fused_moe import config

    operations = torch.ops._C
    operations.mamba_chunk_scan_fwd_cpu, operations.selective_state_update_cpu = scan_prefill, scan_decode
    operations.causal_conv1d_update_cpu_vec = convolution_step
    # It lets only GPUs have experts with no gate, for want of a kernel of its own.
    config.current_platform = types.SimpleNamespace(is_cuda_alike=lambda: True, is_rocm=lambda: False)
