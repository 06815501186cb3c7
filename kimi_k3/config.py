"""The sizes and switches of a model, read from the fields of its `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kimi_k3.errors import K3Error

MODEL_TYPES = ("kimi_k3", "kimi_linear")
MAX_LAYERS = 4096
_TOWER_KIND = {
    "activation_func": "gelu_pytorch_tanh",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "projector_hidden_act": "gelu",
}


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
    mixers: tuple[str, ...]  # each layer's kind of attention, by its name in `kimi_k3.mixers`
    moe_layers: tuple[int, ...]
    dense_inner_size: int
    situ_caps: tuple[float, float | None] | None  # None is SiLU
    kda: KDAConfig
    mla: MLAConfig
    moe: MoEConfig
    eos_ids: tuple[int, ...]

    @property
    def kda_layers(self) -> tuple[int, ...]:
        return self.layers_of("kda")

    def layers_of(self, mixer: str) -> tuple[int, ...]:
        return tuple(layer for layer, name in enumerate(self.mixers) if name == mixer)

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
            mixers=tuple("kda" if layer + 1 in listed else "mla" for layer in range(layers)),
            moe_layers=tuple(i for i in range(first_moe, layers) if i % moe_period == 0),
            dense_inner_size=text.size("intermediate_size"),
            situ_caps=caps if text.choice("hidden_act", "silu", "situ") == "situ" else None,
            kda=_kda(linear),
            mla=_mla(text),
            moe=_moe(text),
            eos_ids=tuple(sorted({*outer.integers("eos_token_id"), *text.integers("eos_token_id")})),
        )


@dataclass(frozen=True)
class VisionConfig:
    """Read only when an image is given, so a tower of another kind does not keep a model from running on text."""

    layers: int
    width: int
    heads: int
    attention_width: int
    inner_size: int
    position_grid: tuple[int, int]
    patch: int  # pixels on a side
    merge: int  # patches on the side of a token
    projector_eps: float
    placeholder: int  # the token that stands for an image
    max_patches: int
    max_side: int  # in patches
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    chessboard: tuple[int, int, int] | None  # behind transparency: a square's side, the top left value, the other

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> Self:
        """From the parsed `config.json` and `preprocessor_config.json`. What the second lacks is as in K3's."""
        if not raw.get("vision_config"):
            raise K3Error("This model has no vision tower, so it takes no images.")
        tower = _Fields(raw).section("vision_config")
        media = _Fields({"media_proc_cfg": {}, **preprocessor}, "preprocessor_config.json").section("media_proc_cfg")
        for key, supported in _TOWER_KIND.items():
            tower.choice(key, supported)
        for key in ("attn_bias", "linear_bias", "patch_embed_proj_bias"):
            tower.require(key, not tower.flag(key), "false")
        merge, heads = tower.integers("merge_kernel_size") or [2], tower.size("vt_num_attention_heads")
        tower.require("merge_kernel_size", min(merge) == max(merge) > 0, "a square")
        attention_width = tower.size("qkv_hidden_size", width := tower.size("vt_hidden_size"))
        tower.require("vt_num_attention_heads", attention_width % (4 * heads) == 0, "a divisor of qkv_hidden_size / 4")
        media.require("fixed_output_tokens", media.raw.get("fixed_output_tokens") is None, "null")
        media.require("image_std", min(deviation := media.colours("image_std")) > 1e-6, "above 0")
        return cls(
            layers=min(tower.size("vt_num_hidden_layers"), MAX_LAYERS),
            width=width,
            heads=heads,
            attention_width=attention_width,
            inner_size=tower.size("vt_intermediate_size"),
            position_grid=(tower.size("init_pos_emb_height"), tower.size("init_pos_emb_width")),
            patch=tower.size("patch_size"),
            merge=merge[0],
            projector_eps=tower.number("projector_ln_eps", 1e-5),
            placeholder=_Fields(raw).size("media_placeholder_token_id"),
            max_patches=media.size("in_patch_limit", 65_536),
            max_side=media.size("patch_limit_on_one_side", 512),
            mean=media.colours("image_mean"),
            deviation=deviation,
            chessboard=_chessboard(media),
        )


@dataclass(frozen=True)
class _Fields:
    """A JSON object whose values are checked as they are read. A null counts as absent."""

    raw: Mapping[str, Any]
    file: str = "config.json"

    def _get(self, key: str, default: Any) -> Any:
        value = default if self.raw.get(key) is None else self.raw[key]
        if value is None:
            raise K3Error(f"{self.file} lacks {key}.")
        return value

    def require(self, key: str, valid: bool, expected: str) -> None:
        if not valid:
            raise K3Error(f"{self.file}: {key} must be {expected}, not {self.raw[key]!r:.80}.")

    def section(self, key: str) -> "_Fields":
        self.require(key, isinstance(self._get(key, None), Mapping), "an object")
        return _Fields(self.raw[key], self.file)

    def size(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        self.require(key, type(value) is int and 0 < value < 2**31, "a positive integer")
        return value

    def count(self, key: str) -> int:
        value = self._get(key, 0)
        self.require(key, type(value) is int and 0 <= value < 2**31, "an integer of 0 or more")
        return value

    def number(self, key: str, default: float) -> float:
        value = self._get(key, default)
        self.require(key, type(value) in (int, float) and abs(value) < 1e38, "a number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        self.require(key, isinstance(value, bool), "true or false")
        return value

    def choice(self, key: str, *options: str) -> str:
        value = self._get(key, options[0])
        self.require(key, value in options, " or ".join(options))
        return value

    def integers(self, key: str) -> list[int]:
        value = self._get(key, [])
        values = value if isinstance(value, list) else [value]
        self.require(key, all(type(item) is int for item in values), "integers")
        return values

    def colours(self, key: str) -> tuple[float, ...]:
        values = self._get(key, [0.5] * 3)
        valid = isinstance(values, list) and len(values) == 3 and all(type(item) in (int, float) for item in values)
        self.require(key, valid and all(abs(item) < 1e6 for item in values), "three numbers")
        return tuple(map(float, values))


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


def _chessboard(media: _Fields) -> tuple[int, int, int] | None:
    key = "transparent_bg_config"
    if media.raw.get(key, {}) is None:
        return None
    board = _Fields({key: {}, **media.raw}, media.file).section(key)
    board.choice("pattern", "chessboard")
    media.choice("transparent_bg_fill_stage", "after_resize")
    white, grey = int(board.number("chessboard_white_value", 255)), int(board.number("chessboard_gray_value", 180))
    first, second = (white, grey) if board.flag("chessboard_square_on_top_left", True) else (grey, white)
    return board.size("chessboard_square_size", 8), first, second
