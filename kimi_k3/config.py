"""The sizes and switches of a model, read from the fields of its `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kimi_k3.errors import K3Error

MODEL_TYPES = ("kimi_k3", "kimi_linear")
MAX_LAYERS = 4096


@dataclass(frozen=True)
class KDAConfig:
    heads: int
    head_size: int
    taps: int
    decay_floor: float | None  # None selects the softplus decay, which is another function
    full_rank_gate: bool


@dataclass(frozen=True)
class MLAConfig:
    heads: int
    query_rank: int | None
    latent_size: int
    key_size: int
    shared_key_size: int  # the "rope" values, which are shared by all heads and never rotated
    value_size: int
    gated: bool


@dataclass(frozen=True)
class MoEConfig:
    experts: int
    top_k: int
    latent_size: int | None
    latent_norm: bool
    inner_size: int
    shared_experts: int
    softmax: bool
    renormalize: bool
    scaling: float
    groups: int
    top_groups: int


@dataclass(frozen=True)
class Config:
    """Hashable, so that it can be a static argument of `jax.jit`. Layers are numbered from 0."""

    layers: int
    width: int
    vocabulary: int
    max_positions: int
    eps: float
    block_size: int | None  # layers in an AttnRes block; None is the plain residual stack
    kda_layers: tuple[int, ...]
    moe_layers: tuple[int, ...]
    dense_inner_size: int
    situ_caps: tuple[float, float | None] | None  # None is SiLU
    kda: KDAConfig
    mla: MLAConfig
    moe: MoEConfig
    eos_ids: tuple[int, ...]

    @property
    def bank_size(self) -> int:
        return math.ceil(self.layers / self.block_size) if self.block_size else 0

    @property
    def expert_width(self) -> int:
        return self.moe.latent_size or self.width

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> Self:
        """Check and read a parsed `config.json`, nested as K3's or flat as Kimi-Linear's."""
        outer = _Fields(raw)
        text = outer.section("text_config") if "text_config" in raw else outer
        _refuse_other_models(outer, text)
        linear = text.section("linear_attn_config")
        layers = text.size("num_hidden_layers")
        if layers > MAX_LAYERS:
            raise K3Error(f"config.json: num_hidden_layers is {layers}; the limit is {MAX_LAYERS}.")
        first_moe, moe_period = text.count("first_k_dense_replace"), text.size("moe_layer_freq", 1)
        caps = (text.number("activation_situ_beta", 0) or 1.0, text.number("activation_situ_linear_beta", 0) or None)
        listed = linear.integers("kda_layers")  # numbered from 1
        return cls(
            layers=layers,
            width=text.size("hidden_size"),
            vocabulary=text.size("vocab_size"),
            max_positions=text.count("max_position_embeddings") or text.size("model_max_length", 1 << 20),
            eps=text.number("rms_norm_eps", 1e-6),
            block_size=text.count("attn_res_block_size") or None,
            kda_layers=tuple(i for i in range(layers) if i + 1 in listed),
            moe_layers=tuple(i for i in range(first_moe, layers) if i % moe_period == 0),
            dense_inner_size=text.size("intermediate_size"),
            situ_caps=caps if text.choice("hidden_act", "silu", "situ") == "situ" else None,
            kda=_kda(linear),
            mla=_mla(text),
            moe=_moe(text),
            eos_ids=tuple(sorted({*outer.integers("eos_token_id"), *text.integers("eos_token_id")})),
        )


@dataclass(frozen=True)
class _Fields:
    """A JSON object whose values are checked as they are read. A null counts as absent."""

    raw: Mapping[str, Any]

    def _get(self, key: str, default: Any) -> Any:
        value = default if self.raw.get(key) is None else self.raw[key]
        if value is None:
            raise K3Error(f"config.json lacks {key}.")
        return value

    def _checked(self, key: str, valid: bool, expected: str) -> None:
        if not valid:
            raise K3Error(f"config.json: {key} must be {expected}, not {self.raw[key]!r:.80}.")

    def section(self, key: str) -> "_Fields":
        self._checked(key, isinstance(self._get(key, None), Mapping), "an object")
        return _Fields(self.raw[key])

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        self._checked(key, type(value) is int and 0 < value < 2**31, "a positive integer")
        return value

    def count(self, key: str) -> int:
        value = self._get(key, 0)
        self._checked(key, type(value) is int and 0 <= value < 2**31, "an integer of 0 or more")
        return value

    def number(self, key: str, default: float) -> float:
        value = self._get(key, default)
        self._checked(key, type(value) in (int, float) and abs(value) < 1e38, "a number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        self._checked(key, isinstance(value, bool), "true or false")
        return value

    def choice(self, key: str, *options: str) -> str:
        value = self._get(key, options[0])
        self._checked(key, value in options, " or ".join(options))
        return value

    def integers(self, key: str) -> list[int]:
        value = self._get(key, [])
        values = value if isinstance(value, list) else [value]
        self._checked(key, all(type(item) is int for item in values), "integers")
        return values


def _refuse_other_models(outer: _Fields, text: _Fields) -> None:
    model_type = outer.raw.get("model_type")
    if any(fields.raw.get("model_type") == "kimi_k31" or fields.raw.get("dsa_config") for fields in (outer, text)):
        raise K3Error(
            "This is Kimi K3.1 (model_type kimi_k31, or a dsa_config), which is not supported: "
            "run as K3, its sparse attention would be wrong past 2,048 tokens."
        )
    for found in (model_type, text.raw.get("model_type") or model_type):
        if found not in MODEL_TYPES:
            raise K3Error(f"config.json has model_type {found!r:.80}; supported are {' and '.join(MODEL_TYPES)}.")
    if not text.flag("mla_use_nope", True):
        raise K3Error("config.json sets mla_use_nope to false; rotary positions are not supported.")


def _kda(linear: _Fields) -> KDAConfig:
    bounded = linear.raw.get("gate_lower_bound") is not None
    return KDAConfig(
        heads=linear.size("num_heads"),
        head_size=linear.size("head_dim"),
        taps=linear.size("short_conv_kernel_size"),
        decay_floor=linear.number("gate_lower_bound", 0) if bounded else None,
        full_rank_gate=linear.flag("use_full_rank_gate"),
    )


def _mla(text: _Fields) -> MLAConfig:
    return MLAConfig(
        heads=text.size("num_attention_heads"),
        query_rank=text.count("q_lora_rank") or None,
        latent_size=text.size("kv_lora_rank"),
        key_size=text.size("qk_nope_head_dim"),
        shared_key_size=text.count("qk_rope_head_dim"),
        value_size=text.size("v_head_dim"),
        gated=text.flag("mla_use_output_gate"),
    )


def _moe(text: _Fields) -> MoEConfig:
    moe = MoEConfig(
        experts=text.size("num_experts"),
        top_k=text.size("num_experts_per_token"),
        latent_size=text.count("routed_expert_hidden_size") or None,
        latent_norm=text.flag("latent_moe_use_norm"),
        inner_size=text.size("moe_intermediate_size"),
        shared_experts=text.count("num_shared_experts"),
        softmax=text.choice("moe_router_activation_func", "sigmoid", "softmax") == "softmax",
        renormalize=text.flag("moe_renormalize", True),
        scaling=text.number("routed_scaling_factor", 1),
        groups=text.size("num_expert_group", 1),
        top_groups=text.size("topk_group", 1),
    )
    if moe.top_k > moe.experts:
        raise K3Error(f"config.json: num_experts_per_token ({moe.top_k}) exceeds num_experts ({moe.experts}).")
    if moe.groups > moe.top_groups and (moe.experts % moe.groups or moe.experts < 2 * moe.groups):
        raise K3Error(f"config.json: {moe.experts} experts do not form {moe.groups} equal groups of two or more.")
    return moe
