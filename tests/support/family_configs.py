"""For each family: which table it is shrunk from, how its sizes shrink, and the config that then fits."""

from typing import NamedTuple

EXPERTS = 6  # Pruned releases have any count.
COMMON = {
    "vocab_size": 256,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}}


class Tiny(NamedTuple):
    table: str
    layers: tuple[int, ...]  # that are kept, and numbered anew
    sizes: dict[int, int]
    config: dict


def settings(text, **more):
    """`key=value` words, for numbers and plain words."""

    def parsed(word):
        return (
            int(word)
            if word.isdigit()
            else float(word)
            if word[0].isdigit()
            else {"true": True, "false": False}.get(word, word)
        )

    return {key: parsed(value) for key, value in (word.split("=") for word in text.split())} | more


def top(architecture, model_type, text="", **more):
    return {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"} | settings(text, **more)


M3 = top(
    "MiniMaxM3SparseForConditionalGeneration",
    "minimax_m3_vl",
    "image_token_index=250 video_token_index=251 projector_hidden_size=256 multimodal_projector_bias=true",
    text_config=settings(
        "hidden_size=256 intermediate_size=256 dense_intermediate_size=512 shared_intermediate_size=256 "
        "num_hidden_layers=2 num_attention_heads=8 num_key_value_heads=4 head_dim=128 rotary_dim=64 "
        "partial_rotary_factor=0.5 use_gemma_norm=true hidden_act=swigluoai swiglu_alpha=1.702 swiglu_limit=7.0 "
        "use_qk_norm=true qk_norm_type=per_head num_local_experts=6 num_experts_per_tok=2 n_shared_experts=1 "
        "scoring_func=sigmoid use_routing_bias=true routed_scaling_factor=2.0 rope_theta=10000 "
        "tie_word_embeddings=false",
        **COMMON,
        moe_layer_freq=[0, 1],
        architectures=["MiniMaxM3SparseForCausalLM"],
        sparse_attention_config=settings(
            "use_sparse_attention=true sparse_index_dim=128 sparse_num_index_heads=4 sparse_topk_blocks=16 "
            "sparse_block_size=128 sparse_score_type=max sparse_local_block=1 sparse_init_block=0",
            sparse_attention_freq=[0, 1],
            sparse_disable_index_value=[0, 1],
        ),
    ),
    vision_config=settings(
        "hidden_size=320 intermediate_size=256 num_attention_heads=4 num_hidden_layers=1 patch_size=14 image_size=56 "
        "num_channels=3 hidden_act=gelu layer_norm_eps=1e-5 rope_theta=10000.0",
        img_token_compression_config={"spatial_merge_size": 2, "temporal_patch_size": 2},
    ),
)
M3_SIZES = {6144: 256, 8192: 1024, 12288: 512, 3072: 256, 200064: 256, 1280: 320, 5120: 256, 24576: 1024}
LATENT = COMMON | settings(
    "hidden_size=256 intermediate_size=512 moe_intermediate_size=256 num_hidden_layers=2 first_k_dense_replace=1 "
    "moe_layer_freq=1 num_attention_heads=4 num_key_value_heads=4 q_lora_rank=256 kv_lora_rank=512 "
    "qk_nope_head_dim=128 qk_rope_head_dim=64 v_head_dim=128 n_routed_experts=6 n_shared_experts=1 "
    "num_experts_per_tok=2 n_group=1 topk_group=1 hidden_act=silu scoring_func=sigmoid topk_method=noaux_tc "
    "norm_topk_prob=true routed_scaling_factor=2.5 tie_word_embeddings=false"
)
QWEN = COMMON | settings(
    "num_hidden_layers=2 head_dim=256 num_key_value_heads=1 linear_key_head_dim=128 linear_value_head_dim=128 "
    "linear_num_key_heads=2 linear_conv_kernel_dim=4 mtp_num_hidden_layers=1 tie_word_embeddings=false",
    layer_types=["linear_attention", "full_attention"],
    rope_parameters=settings(
        "rope_type=default rope_theta=10000 partial_rotary_factor=0.25 mrope_interleaved=true",
        mrope_section=[11, 11, 10],
    ),
)
QWEN_VISION = settings(
    "depth=1 hidden_size=128 intermediate_size=256 num_heads=2 num_position_embeddings=16", deepstack_visual_indexes=[]
)
QWEN_SIZES = {248320: 256, 1152: 128, 3456: 384, 4304: 256, 4608: 512, 2304: 16}
KIMI_VISION = settings(
    "vt_num_hidden_layers=1 vt_hidden_size=128 vt_num_attention_heads=2 mm_hidden_size=128 text_hidden_size=256 "
    "patch_size=14"
)
LATENT_SIZES = {7168: 256, 1536: 256, 18432: 512, 2048: 256, 163840: 256}

FAMILIES = {
    "minimax_m3": Tiny("MiniMax-M3", (0, 3), M3_SIZES, M3),
    "minimax_m3_mxfp8": Tiny(
        "MiniMax-M3-MXFP8", (0, 3), M3_SIZES, M3 | {"quantization_config": {"quant_method": "mxfp8"}}
    ),
    "step3": Tiny(
        "Step-3.5-Flash",
        (0, 3, 4, 45),
        {4096: 256, 8192: 512, 12288: 768, 1024: 256, 64: 4, 96: 6, 11264: 512, 1280: 256, 128896: 256, 288: EXPERTS},
        top(
            "Step3p5ForCausalLM",
            "step3p5",
            "hidden_size=256 intermediate_size=512 moe_intermediate_size=256 share_expert_dim=256 num_hidden_layers=3 "
            "head_dim=128 num_attention_heads=4 num_attention_groups=2 moe_num_experts=6 moe_top_k=2 "
            "sliding_window=16 num_nextn_predict_layers=1 moe_router_scaling_factor=3.0 use_head_wise_attn_gate=true "
            "use_moe_router_bias=true need_fp32_gate=true use_moe=true moe_router_activation=sigmoid "
            "norm_expert_weight=true use_qk_norm=true att_impl_type=GQA",
            **COMMON,
            moe_layers_enum="1,2",
            layer_types=["full_attention", "sliding_attention"] * 2,
            attention_other_setting=settings(
                "attention_type=sliding_attention num_attention_heads=6 num_attention_groups=2 head_dim=128"
            ),
            swiglu_limits=[0.0, 0.0, 7.0, 0.0],
            swiglu_limits_shared=[0.0, 0.0, 16.0, 0.0],
            rope_theta=[10000.0] * 4,
            partial_rotary_factors=[0.5, 1.0] * 2,
        ),
    ),
    "qwen3_5_moe": Tiny(
        "Qwen3.5-35B-A3B",
        (0, 3),
        QWEN_SIZES | {2048: 256, 8192: 1024, 4096: 512, 1024: 512, 512: 256, 32: 4},
        top(
            "Qwen3_5MoeForConditionalGeneration",
            "qwen3_5_moe",
            text_config=QWEN
            | settings(
                "hidden_size=256 num_attention_heads=2 linear_num_value_heads=4 num_experts=6 num_experts_per_tok=2 "
                "moe_intermediate_size=256 shared_expert_intermediate_size=256"
            ),
            vision_config=QWEN_VISION | {"out_hidden_size": 256},
        ),
    ),
    "qwen3_5": Tiny(
        "Qwen3.6-27B",
        (0, 3),
        QWEN_SIZES | {5120: 640, 12288: 1536, 1024: 256, 6144: 768, 10240: 1280, 48: 6, 17408: 256},
        top(
            "Qwen3_5ForConditionalGeneration",
            "qwen3_5",
            text_config=QWEN
            | settings("hidden_size=640 intermediate_size=256 num_attention_heads=3 linear_num_value_heads=6"),
            vision_config=QWEN_VISION | {"out_hidden_size": 640},
        ),
    ),
    "gemma4": Tiny(
        "gemma-4-31B-it",
        (0, 5),
        {
            5376: 256,
            21504: 512,
            8192: 512,
            4096: 256,
            16384: 1024,
            2048: 512,
            262144: 256,
            1152: 144,
            4304: 256,
            10240: 64,
        },
        top(
            "Gemma4ForConditionalGeneration",
            "gemma4",
            "tie_word_embeddings=true",
            audio_config=None,
            text_config=COMMON
            | settings(
                "hidden_size=256 intermediate_size=512 num_hidden_layers=2 num_attention_heads=2 "
                "num_key_value_heads=1 head_dim=256 global_head_dim=512 num_global_key_value_heads=1 "
                "attention_k_eq_v=true sliding_window=16 hidden_size_per_layer_input=0 final_logit_softcapping=30.0",
                layer_types=["sliding_attention", "full_attention"],
            ),
            vision_config=settings(
                "hidden_size=144 intermediate_size=256 num_hidden_layers=1 num_attention_heads=2 "
                "num_key_value_heads=2 head_dim=72 position_embedding_size=64 standardize=true "
                "default_output_length=280"
            ),
        ),
    ),
    "deepseek_v3": Tiny(
        "DeepSeek-R1",
        (0, 3, 61),
        LATENT_SIZES | {24576: 768, 32768: 1024, 16384: 512, 14336: 512, 129280: 256},
        top("DeepseekV3ForCausalLM", "deepseek_v3", "num_nextn_predict_layers=1", **LATENT, **FP8),
    ),
    "glm5": Tiny(
        "GLM-5.1",
        (0, 3, 78),
        {6144: 256, 2048: 256, 16384: 1024, 28672: 1792, 12288: 512, 154880: 256},
        top("GlmMoeDsaForCausalLM", "glm_moe_dsa", **LATENT)
        | settings(
            "qk_nope_head_dim=192 v_head_dim=256 index_head_dim=128 index_n_heads=32 index_topk=2048 "
            "num_nextn_predict_layers=1"
        ),
    ),
    "kimi_k2": Tiny(
        "Kimi-K2.5",
        (0, 1),
        LATENT_SIZES | {12288: 768, 16384: 1024, 8192: 512, 1152: 128, 3456: 384, 4304: 256, 4608: 512},
        top(
            "KimiK25ForConditionalGeneration",
            "kimi_k25",
            "media_placeholder_token_id=250 projection_hidden_size=128",
            text_config=top(
                "DeepseekV3ForCausalLM", "kimi_k2", **LATENT, quantization_config={"quant_method": "compressed-tensors"}
            ),
            vision_config=KIMI_VISION
            | settings("hidden_size=128 intermediate_size=256 num_hidden_layers=1 num_attention_heads=2"),
        ),
    ),
    "kimi_k3": Tiny(
        "Kimi-K3",
        (0, 3),
        LATENT_SIZES
        | {
            12288: 512,
            96: 4,
            18432: 768,
            24576: 1024,
            33792: 512,
            3584: 128,
            3072: 256,
            6144: 512,
            1024: 128,
            4096: 512,
            4608: 768,
        },
        top(
            "KimiK3ForConditionalGeneration",
            "kimi_k3",
            "media_placeholder_token_id=250",
            text_config=top(
                "KimiLinearForCausalLM",
                "kimi_linear",
                **LATENT,
                quantization_config={"quant_method": "compressed-tensors"},
            )
            | settings(
                "hidden_act=situ activation_situ_beta=4.0 activation_situ_linear_beta=25.0 attn_res_block_size=12 "
                "num_experts=6 num_experts_per_token=2 num_shared_experts=2 routed_expert_hidden_size=128 "
                "latent_moe_use_norm=true mla_use_nope=true mla_use_output_gate=true moe_renormalize=true "
                "moe_router_activation_func=sigmoid num_expert_group=1 use_grouped_topk=true",
                linear_attn_config=settings(
                    "head_dim=128 num_heads=4 short_conv_kernel_size=4 use_full_rank_gate=true",
                    kda_layers=[1],
                    full_attn_layers=[2],
                    gate_lower_bound=-5.0,
                ),
            ),
            vision_config=KIMI_VISION
            | settings(
                "vt_intermediate_size=512 qkv_hidden_size=256 mm_projector_type=patchmergerv2 norm_type=rmsnorm "
                "mlp_type=mlp2"
            ),
        ),
    ),
    "deepseek_v4": Tiny(
        "DeepSeek-V4-Flash-0731",
        (0, 3, 4),
        {4096: 512, 32768: 4096, 16384: 2048, 2048: 256, 12288: 1536, 129280: 256, 4352: 768},
        top(
            "DeepseekV4ForCausalLM",
            "deepseek_v4",
            "hidden_size=512 moe_intermediate_size=256 num_hidden_layers=3 num_hash_layers=1 num_attention_heads=8 "
            "num_key_value_heads=1 head_dim=512 q_lora_rank=1024 o_lora_rank=1024 o_groups=8 qk_rope_head_dim=64 "
            "n_routed_experts=6 n_shared_experts=1 num_experts_per_tok=6 hc_mult=4 hc_eps=1e-6 hc_sinkhorn_iters=20 "
            "index_head_dim=128 index_n_heads=64 index_topk=512 scoring_func=sqrtsoftplus topk_method=noaux_tc "
            "norm_topk_prob=true routed_scaling_factor=1.5 sliding_window=128 swiglu_limit=10.0 hidden_act=silu "
            "expert_dtype=fp4 rope_theta=10000 compress_rope_theta=160000 num_nextn_predict_layers=1",
            **COMMON,
            **FP8,
            compress_ratios=[0, 128, 4, 0, 0, 0],
            dspark_target_layer_ids=[0, 1, 2],
            **settings("dspark_markov_rank=256 dspark_block_size=5 dspark_noise_token_id=250"),
            rope_scaling=settings("type=yarn factor=16 beta_fast=32 beta_slow=1 original_max_position_embeddings=64"),
        ),
    ),
    "gpt_oss": Tiny(
        "gpt-oss-20b",
        (0, 1),
        {2880: 256, 5760: 512, 4096: 256, 512: 128, 64: 4, 201088: 256, 32: EXPERTS},
        top(
            "GptOssForCausalLM",
            "gpt_oss",
            "hidden_size=256 intermediate_size=256 num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 "
            "head_dim=64 num_local_experts=6 num_experts_per_tok=2 sliding_window=16 swiglu_limit=7.0",
            **COMMON,
            quantization_config={"quant_method": "mxfp4"},
        ),
    ),
    "qwen3_moe_fp8": Tiny(
        "Qwen3-30B-A3B-Thinking-2507-FP8",
        (0,),
        {2048: 256, 4096: 512, 512: 256, 768: 256, 151936: 256},
        top(
            "Qwen3MoeForCausalLM",
            "qwen3_moe",
            "hidden_size=256 moe_intermediate_size=256 num_hidden_layers=1 num_attention_heads=4 "
            "num_key_value_heads=2 head_dim=128 num_experts=6 num_experts_per_tok=2",
            **COMMON,
            **FP8,
        ),
    ),
}
