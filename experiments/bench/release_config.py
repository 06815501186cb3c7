"""A `Config` as the release's `config.json` would state it, for this program and for other people's converters."""

from typing import Any

from kimi_k3.config import Config

MXFP4 = "mxfp4-pack-quantized"
QUANTIZATION = {
    "config_groups": {
        "group_0": {
            "format": MXFP4,
            "input_activations": None,
            "output_activations": None,
            "targets": ["Linear"],
            "weights": {
                "dynamic": False,
                "group_size": 32,
                "num_bits": 4,
                "observer": "minmax",
                "scale_dtype": "torch.uint8",
                "strategy": "group",
                "symmetric": True,
                "type": "float",
            },
        }
    },
    "format": MXFP4,
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
}


def release_config(config: Config) -> dict[str, Any]:
    """For a model like K3: its dense layers come first, and its activation is SiTU. It has no vision tower."""
    assert config.situ_caps and config.moe_layers == tuple(range(config.moe_layers[0], config.layers))
    common = {"dtype": "bfloat16", "eos_token_id": min(config.eos_ids, default=None), "tie_word_embeddings": False}
    text = {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "num_hidden_layers": config.layers,
        "num_nextn_predict_layers": 0,
        "hidden_size": config.width,
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": config.eps,
        "attn_res_block_size": config.block_size,
        "intermediate_size": config.dense_inner_size,
        "hidden_act": "situ",
        "activation_situ_beta": config.situ_caps[0],
        "activation_situ_linear_beta": config.situ_caps[1],
        "quantization_config": QUANTIZATION,
    }
    return {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        **common,
        "text_config": common | text | _attention(config) | _mixture(config),
    }


def _attention(config: Config) -> dict[str, Any]:
    kda, mla = config.kda, config.mla
    return {
        "linear_attn_config": {
            "kda_layers": [layer + 1 for layer in config.layers_of("kda")],
            "full_attn_layers": [layer + 1 for layer in config.layers_of("mla")],
            "num_heads": kda.heads,
            "head_dim": kda.head_size,
            "short_conv_kernel_size": kda.taps,
            "gate_lower_bound": kda.decay_floor,
            "use_full_rank_gate": kda.full_rank_gate,
        },
        "num_attention_heads": mla.heads,
        "num_key_value_heads": mla.heads,
        "q_lora_rank": mla.query_rank,
        "kv_lora_rank": mla.latent_size,
        "qk_nope_head_dim": mla.key_size,
        "qk_rope_head_dim": mla.shared_key_size,
        "v_head_dim": mla.value_size,
        "mla_use_nope": True,
        "mla_use_output_gate": mla.gated,
    }


def _mixture(config: Config) -> dict[str, Any]:
    moe = config.moe
    return {
        "first_k_dense_replace": config.moe_layers[0],
        "moe_layer_freq": 1,
        "num_experts": moe.experts,
        "num_experts_per_token": moe.top_k,
        "num_shared_experts": moe.shared_experts,
        "routed_expert_hidden_size": moe.latent_size,
        "latent_moe_use_norm": moe.latent_norm,
        "moe_intermediate_size": moe.inner_size,
        "moe_router_activation_func": "softmax" if moe.softmax else "sigmoid",
        "moe_renormalize": moe.renormalize,
        "routed_scaling_factor": moe.scaling,
        "num_expert_group": moe.groups,
        "topk_group": moe.top_groups,
        "topk_method": "noaux_tc",
        "use_grouped_topk": True,
    }
