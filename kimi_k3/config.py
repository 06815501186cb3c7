"""The sizes and switches of a model, read from the fields of its `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from kimi_k3.errors import K3Error

if TYPE_CHECKING:
    from kimi_k3.config_json import Chessboard, LinearAttention, Text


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
class IndexerConfig:
    """Of K3.1's sparse attention."""

    heads: int
    head_size: int
    top_k: int  # the positions that a query keeps
    eps: float  # of the keys' norm


@dataclass(frozen=True)
class MoEConfig:
    experts: int  # in a layer; if the layers differ, in the one that has the most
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
    experts_by_layer: tuple[int, ...] = ()  # only if the layers differ; 0 for a dense one

    def experts_in(self, layer: int) -> int:
        """Of a layer that has experts."""
        return self.experts_by_layer[layer] if self.experts_by_layer else self.experts

    @property
    def fewest_experts(self) -> int:
        return min(filter(None, self.experts_by_layer), default=self.experts)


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
    indexer: IndexerConfig | None = None

    def __hash__(self) -> int:
        """Of a few fields, since each call of a compiled stage takes it."""
        return hash((self.layers, self.width, self.vocabulary))

    @property
    def kda_layers(self) -> tuple[int, ...]:
        return self.layers_of("kda")

    def layers_of(self, mixer: str) -> tuple[int, ...]:
        return tuple(layer for layer, name in enumerate(self.mixers) if name == mixer)

    def with_index_k(self, index_k: int | None) -> Self:
        """The same model, whose sparse attention keeps so many positions. None changes nothing."""
        if index_k is None or self.indexer is None or index_k == self.indexer.top_k:
            return self
        return replace(self, indexer=replace(self.indexer, top_k=index_k))

    def shortened(self, layers: int) -> Self:
        """A model of only the first layers. Its bank is smaller, so its values have other shapes than this one's."""
        moe_layers = tuple(layer for layer in self.moe_layers if layer < layers)
        return replace(self, layers=layers, mixers=self.mixers[:layers], moe_layers=moe_layers)

    @property
    def bank_size(self) -> int:
        return math.ceil(self.layers / self.block_size) if self.block_size else 0

    @property
    def expert_width(self) -> int:
        return self.moe.latent_size or self.width

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> Self:
        """Check and read a parsed `config.json`, nested as K3's or flat as Kimi-Linear's."""
        from kimi_k3.config_json import TextFile  # pydantic is slow to import

        file = TextFile.read(raw)
        text = file.text_config
        layers = range(text.num_hidden_layers)
        kda_layers = {number - 1 for number in text.linear_attn_config.kda_layers}
        situ_caps = (text.activation_situ_beta or 1.0, text.activation_situ_linear_beta or None)
        attention = "dsa" if text.dsa_config else "mla"
        return cls(
            layers=len(layers),
            width=text.hidden_size,
            vocabulary=text.vocab_size,
            max_positions=text.max_position_embeddings or text.model_max_length,
            eps=text.rms_norm_eps,
            block_size=text.attn_res_block_size or None,
            mixers=tuple("kda" if layer in kda_layers else attention for layer in layers),
            moe_layers=text.moe_layers,
            dense_inner_size=text.intermediate_size,
            situ_caps=situ_caps if text.hidden_act == "situ" else None,
            kda=_kda(text.linear_attn_config),
            mla=_mla(text),
            moe=_moe(text),
            eos_ids=tuple(sorted({*file.eos_token_id, *text.eos_token_id})),
            indexer=_indexer(text),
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
        from kimi_k3.config_json import MAX_LAYERS, PreprocessorFile, VisionFile

        if not raw.get("vision_config"):
            raise K3Error("This model has no vision tower, so it takes no images.")
        file = VisionFile.read(raw)
        tower = file.vision_config
        media = PreprocessorFile.read(preprocessor).media_proc_cfg
        return cls(
            layers=min(tower.vt_num_hidden_layers, MAX_LAYERS),
            width=tower.vt_hidden_size,
            heads=tower.vt_num_attention_heads,
            attention_width=tower.attention_width,
            inner_size=tower.vt_intermediate_size,
            position_grid=(tower.init_pos_emb_height, tower.init_pos_emb_width),
            patch=tower.patch_size,
            merge=tower.merge_kernel_size[0] if tower.merge_kernel_size else 2,
            projector_eps=tower.projector_ln_eps,
            placeholder=file.media_placeholder_token_id,
            max_patches=media.in_patch_limit,
            max_side=media.patch_limit_on_one_side,
            mean=tuple(media.image_mean),
            deviation=tuple(media.image_std),
            chessboard=_chessboard(media.transparent_bg_config) if media.transparent_bg_config else None,
        )


def _kda(linear: "LinearAttention") -> KDAConfig:
    return KDAConfig(
        heads=linear.num_heads,
        head_size=linear.head_dim,
        taps=linear.short_conv_kernel_size,
        decay_floor=linear.gate_lower_bound,
        full_rank_gate=linear.use_full_rank_gate,
    )


def _mla(text: "Text") -> MLAConfig:
    return MLAConfig(
        heads=text.num_attention_heads,
        query_rank=text.q_lora_rank or None,
        latent_size=text.kv_lora_rank,
        key_size=text.qk_nope_head_dim,
        shared_key_size=text.qk_rope_head_dim,
        value_size=text.v_head_dim,
        gated=text.mla_use_output_gate,
    )


def _indexer(text: "Text") -> IndexerConfig | None:
    if (sparse := text.dsa_config) is None:
        return None
    return IndexerConfig(
        heads=sparse.index_num_heads,
        head_size=sparse.index_head_dim,
        top_k=sparse.index_topk,
        eps=text.rms_norm_eps if sparse.index_norm_eps is None else sparse.index_norm_eps,
    )


def _moe(text: "Text") -> MoEConfig:
    by_layer = tuple(text.num_experts_per_layer or ())
    counts = set(by_layer) - {0}
    return MoEConfig(
        experts=max(counts, default=text.num_experts),
        top_k=text.num_experts_per_token,
        latent_size=text.routed_expert_hidden_size or None,
        latent_norm=text.latent_moe_use_norm,
        inner_size=text.moe_intermediate_size,
        shared_experts=text.num_shared_experts,
        softmax=text.moe_router_activation_func == "softmax",
        renormalize=text.moe_renormalize,
        scaling=text.routed_scaling_factor,
        groups=text.num_expert_group,
        top_groups=text.topk_group,
        experts_by_layer=by_layer if len(counts) > 1 else (),
    )


def _chessboard(board: "Chessboard") -> tuple[int, int, int]:
    white = int(board.chessboard_white_value)
    grey = int(board.chessboard_gray_value)
    if board.chessboard_square_on_top_left:
        return board.chessboard_square_size, white, grey
    return board.chessboard_square_size, grey, white
