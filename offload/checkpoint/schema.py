"""The name and shape of every tensor, as trees of the model's weights with a `Spec` in each place."""

from dataclasses import dataclass
from typing import Any, Literal

import jax

from kimi_k3.attnres import MixWeights
from kimi_k3.config import Config, VisionConfig
from kimi_k3.kda import KDAWeights
from kimi_k3.mla import MLAWeights
from kimi_k3.model import AttentionWeights, TapWeights
from kimi_k3.moe import MoEWeights
from kimi_k3.ops import MLPWeights
from kimi_k3.router import RouterWeights
from kimi_k3.vision import BlockWeights, PatchWeights, ProjectorWeights

K3_PREFIX = "language_model."
VISION_PREFIXES = ("vision_tower.", "mm_projector.")
# A matrix named X.weight may be stored as one of these pairs of codes and scales.
MXFP4_SUFFIXES = ("_packed", "_scale")
INT8_SUFFIXES = ("_int8", "_row_scale")
SUFFIXES = {"int8": INT8_SUFFIXES, "mxfp4": MXFP4_SUFFIXES}

# Of the three kinds of matrix, only a projection is ever rounded.
Role = Literal["projection", "router", "expert", "embedding", "gain", "log_rate", "patches", "other"]


@dataclass(frozen=True, slots=True)
class Spec:
    name: str
    shape: tuple[int, ...]
    role: Role
    float32: bool = False  # in the release; either type is read

    @property
    def is_matrix(self) -> bool:
        return self.role in ("projection", "router", "expert")


@dataclass(frozen=True)
class _Scope:
    """Makes the specs under one name. They are typed Any because they stand in for arrays and matrices."""

    prefix: str

    def __truediv__(self, name: str | int) -> "_Scope":
        return _Scope(f"{self.prefix}{name}.")

    def matrix(self, name: str, rows: int, columns: int, role: Role = "projection") -> Any:
        return Spec(f"{self.prefix}{name}.weight", (rows, columns), role)

    def gain(self, name: str, size: int, float32: bool = False) -> Any:
        return Spec(f"{self.prefix}{name}.weight", (size,), "gain", float32)

    def float32(self, name: str, *shape: int, role: Role = "other") -> Any:
        return Spec(self.prefix + name, shape, role, float32=True)


class Schema:
    def __init__(self, config: Config, prefix: str = K3_PREFIX) -> None:
        self.config = config
        root = _Scope(prefix)
        self._model = root / "model"
        self.embedding = self._model.matrix("embed_tokens", config.vocabulary, config.width, "embedding")
        self.final = self._tap(self._model, "output_attn_res", "norm")
        self.head = root.matrix("lm_head", config.vocabulary, config.width)

    def without_experts(self) -> list[Spec]:
        halves = [half(layer) for layer in range(self.config.layers) for half in (self.attention, self.feed_forward)]
        return jax.tree.leaves([self.embedding, halves, self.final, self.head])

    def attention(self, layer: int) -> AttentionWeights:
        scope = self._model / "layers" / layer
        mixer = self._kda if layer in self.config.kda_layers else self._mla
        return AttentionWeights(
            before=self._tap(scope, "self_attention_res", "input_layernorm"),
            mixer=mixer(scope / "self_attn"),
            after=self._tap(scope, "mlp_res", "post_attention_layernorm"),
        )

    def feed_forward(self, layer: int) -> MoEWeights | MLPWeights:
        scope, moe, width = self._model / "layers" / layer, self.config.moe, self.config.width
        if layer not in self.config.moe_layers:
            return self._mlp(scope / "mlp", self.config.dense_inner_size)
        scope, latent = scope / "block_sparse_moe", moe.latent_size
        return MoEWeights(
            router=RouterWeights(
                gate=scope.matrix("gate", moe.experts, width, "router"),
                bias=scope.float32("gate.e_score_correction_bias", moe.experts),
            ),
            down=scope.matrix("routed_expert_down_proj", latent, width) if latent else None,
            norm=scope.gain("routed_expert_norm", latent) if latent and moe.latent_norm else None,
            up=scope.matrix("routed_expert_up_proj", width, latent) if latent else None,
            shared=self._mlp(scope / "shared_experts", moe.shared_experts * moe.inner_size)
            if moe.shared_experts
            else None,
        )

    def expert(self, layer: int, expert: int) -> MLPWeights:
        scope = self._model / f"layers.{layer}.block_sparse_moe.experts.{expert}"
        inner, width = self.config.moe.inner_size, self.config.expert_width
        gate, up = (scope.matrix(name, inner, width, "expert") for name in ("w1", "w3"))
        return MLPWeights(gate, up, down=scope.matrix("w2", width, inner, "expert"))

    def _tap(self, scope: _Scope, mix: str, norm: str) -> TapWeights:
        width = self.config.width
        weights = MixWeights(scope.gain(f"{mix}_norm", width), scope.matrix(f"{mix}_proj", 1, width, "other"))
        return TapWeights(weights if self.config.block_size else None, scope.gain(norm, width))

    def _mlp(self, scope: _Scope, inner: int) -> MLPWeights:
        gate, up = (scope.matrix(name, inner, self.config.width) for name in ("gate_proj", "up_proj"))
        return MLPWeights(gate, up, down=scope.matrix("down_proj", self.config.width, inner))

    def _kda(self, scope: _Scope) -> KDAWeights:
        kda, width = self.config.kda, self.config.width
        channels = kda.heads * kda.head_size

        def factors(name: str) -> tuple[Any, Any]:
            rank = kda.head_size
            return scope.matrix(f"{name}_a_proj", rank, width), scope.matrix(f"{name}_b_proj", channels, rank)

        return KDAWeights(
            projections=tuple(scope.matrix(f"{name}_proj", channels, width) for name in "qkv"),
            convolutions=tuple(scope.float32(f"{name}_conv1d.weight", channels, 1, kda.taps) for name in "qkv"),
            decay=factors("f"),
            decay_bias=scope.float32("dt_bias", channels),
            log_rate=scope.float32("A_log", kda.heads, role="log_rate"),
            strength=scope.matrix("b_proj", kda.heads, width),
            gate=(scope.matrix("g_proj", channels, width),) if kda.full_rank_gate else factors("g"),
            norm=scope.gain("o_norm", kda.head_size, float32=True),
            output=scope.matrix("o_proj", width, channels),
        )

    def _mla(self, scope: _Scope) -> MLAWeights:
        mla, width, rank = self.config.mla, self.config.width, self.config.mla.query_rank
        queries, values = mla.heads * (mla.key_size + mla.shared_key_size), mla.heads * mla.value_size
        return MLAWeights(
            query_down=scope.matrix("q_a_proj", rank, width) if rank else None,
            query_norm=scope.gain("q_a_layernorm", rank) if rank else None,
            query=scope.matrix("q_b_proj", queries, rank) if rank else scope.matrix("q_proj", queries, width),
            compress=scope.matrix("kv_a_proj_with_mqa", mla.latent_size + mla.shared_key_size, width),
            latent_norm=scope.gain("kv_a_layernorm", mla.latent_size),
            expand=scope.matrix("kv_b_proj", mla.heads * (mla.key_size + mla.value_size), mla.latent_size),
            gate=scope.matrix("g_proj", values, width) if mla.gated else None,
            output=scope.matrix("o_proj", width, values),
        )


def tower_schema(vision: VisionConfig, model_width: int) -> list[PatchWeights | BlockWeights | ProjectorWeights]:
    """The vision tower's blocks, in the order in which they run."""
    (tower, projector), width = map(_Scope, VISION_PREFIXES), vision.width
    joined = width * vision.merge**2

    def block(scope: _Scope) -> BlockWeights:
        return BlockWeights(
            attention_norm=scope.gain("norm0", width),
            qkv=scope.matrix("wqkv", 3 * vision.attention_width, width),
            output=scope.matrix("wo", width, vision.attention_width),
            mlp_norm=scope.gain("norm1", width),
            up=scope.matrix("mlp.fc0", vision.inner_size, width),
            down=scope.matrix("mlp.fc1", width, vision.inner_size),
        )

    return [
        PatchWeights(
            projection=tower.matrix("patch_embed.proj", width, 3 * vision.patch**2, "patches"),
            positions=tower.float32("patch_embed.pos_emb.weight", *vision.position_grid, width),
        ),
        *(block(tower / "encoder.blocks" / layer) for layer in range(vision.layers)),
        ProjectorWeights(
            tower_norm=tower.gain("encoder.final_layernorm", width),
            first=projector.matrix("proj.0", joined, joined),
            second=projector.matrix("proj.2", model_width, joined),
            norm=projector.gain("post_norm", model_width),
        ),
    ]
