"""k3-nano's shape and training settings."""

from dataclasses import dataclass
from typing import Any

from kimi_k3.text.chat import END_OF_MESSAGE
from kimi_k3.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Recipe:
    layers: int = 9
    width: int = 192
    block_size: int = 3
    experts: int = 80
    top_k: int = 16
    steps: int = 2500
    batch: int = 64
    length: int = 512
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    bias_rate: float = 1e-3  # how far a step moves an expert's selection bias toward an even load
    numerics: str = "approx"
    seed: int = 0

    def config(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """A `config.json` of K3's form: three KDA layers to each MLA layer, and MLA last."""
        numbers = range(1, self.layers + 1)
        full = [n for n in numbers if n % 4 == 0 or n == self.layers]
        spellings = {"bos_token_id": "[BOS]", "eos_token_id": END_OF_MESSAGE, "pad_token_id": "[PAD]"}
        ids = {key: tokenizer.control[spelling] for key, spelling in spellings.items()}
        weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
        text = {
            "model_type": "kimi_linear",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "vocab_size": tokenizer.size,
            "max_position_embeddings": 1_048_576,
            "rms_norm_eps": 1e-5,
            "attn_res_block_size": self.block_size,
            "linear_attn_config": {
                "kda_layers": [n for n in numbers if n not in full],
                "full_attn_layers": full,
                "num_heads": 4,
                "head_dim": 32,
                "short_conv_kernel_size": 4,
                "gate_lower_bound": -5.0,
                "use_full_rank_gate": True,
            },
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "q_lora_rank": 96,
            "kv_lora_rank": 64,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 16,
            "v_head_dim": 32,
            "mla_use_nope": True,
            "mla_use_output_gate": True,
            "hidden_act": "situ",
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
            "first_k_dense_replace": 1,
            "moe_layer_freq": 1,
            "intermediate_size": 512,
            "num_experts": self.experts,
            "num_experts_per_token": self.top_k,
            "num_shared_experts": 2,
            "routed_expert_hidden_size": 96,
            "moe_intermediate_size": 64,
            "latent_moe_use_norm": True,
            "moe_router_activation_func": "sigmoid",
            "moe_renormalize": True,
            "routed_scaling_factor": 1.0,
            "num_expert_group": 1,
            "topk_group": 1,
            "tie_word_embeddings": False,
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "mxfp4-pack-quantized",
                "config_groups": {"group_0": {"targets": ["re:.*\\.experts\\..*"], "weights": weights}},
            },
        }
        return {"model_type": "kimi_k3", "dtype": "bfloat16", **ids, "text_config": text | ids}
