"""The name and shape of every tensor, as trees of the model's weights with a `Spec` in each place."""

import jax

from kimi_k3.attention import AttentionWeights
from kimi_k3.attnres import MixWeights, TapWeights
from kimi_k3.config import Config, VisionConfig
from kimi_k3.mixers import mixer_of
from kimi_k3.moe import MoEWeights
from kimi_k3.ops import MLPWeights
from kimi_k3.router import RouterWeights
from kimi_k3.tensor_specs import Scope, Spec
from kimi_k3.vision import BlockWeights, PatchWeights, ProjectorWeights

K3_PREFIX = "language_model."
VISION_PREFIXES = ("vision_tower.", "mm_projector.")
# A matrix named X.weight may be stored as one of these pairs of codes and scales.
MXFP4_SUFFIXES = ("_packed", "_scale")
INT8_SUFFIXES = ("_int8", "_row_scale")
SUFFIXES = {"int8": INT8_SUFFIXES, "mxfp4": MXFP4_SUFFIXES}


class Schema:
    def __init__(self, config: Config, prefix: str = K3_PREFIX) -> None:
        self.config = config
        root = Scope(prefix)
        self._model = root / "model"
        self.embedding = self._model.matrix("embed_tokens", config.vocabulary, config.width, "embedding")
        self.final = self._tap(self._model, "output_attn_res", "norm")
        self.head = root.matrix("lm_head", config.vocabulary, config.width)

    def without_experts(self, first_layers: int | None = None) -> list[Spec]:
        """With `first_layers`, only the embedding and those."""
        layers = range(first_layers or self.config.layers)
        halves = [half(layer) for layer in layers for half in (self.attention, self.feed_forward)]
        return jax.tree.leaves([self.embedding, halves, [] if first_layers else [self.final, self.head]])

    def attention(self, layer: int) -> AttentionWeights:
        scope = self._model / "layers" / layer
        return AttentionWeights(
            before=self._tap(scope, "self_attention_res", "input_layernorm"),
            mixer=mixer_of(self.config, layer).specs(self.config, scope / "self_attn"),
            after=self._tap(scope, "mlp_res", "post_attention_layernorm"),
        )

    def feed_forward(self, layer: int) -> MoEWeights | MLPWeights:
        scope, moe, width = self._model / "layers" / layer, self.config.moe, self.config.width
        if layer not in self.config.moe_layers:
            return self._mlp(scope / "mlp", self.config.dense_inner_size)
        scope, latent = scope / "block_sparse_moe", moe.latent_size
        return MoEWeights(
            router=RouterWeights(
                gate=scope.matrix("gate", moe.experts_in(layer), width, "router"),
                bias=scope.float32("gate.e_score_correction_bias", moe.experts_in(layer)),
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

    def _tap(self, scope: Scope, mix: str, norm: str) -> TapWeights:
        width = self.config.width
        weights = MixWeights(scope.gain(f"{mix}_norm", width), scope.matrix(f"{mix}_proj", 1, width, "other"))
        return TapWeights(weights if self.config.block_size else None, scope.gain(norm, width))

    def _mlp(self, scope: Scope, inner: int) -> MLPWeights:
        gate, up = (scope.matrix(name, inner, self.config.width) for name in ("gate_proj", "up_proj"))
        return MLPWeights(gate, up, down=scope.matrix("down_proj", self.config.width, inner))


def tower_schema(vision: VisionConfig, model_width: int) -> list[PatchWeights | BlockWeights | ProjectorWeights]:
    """The vision tower's blocks, in the order in which they run."""
    (tower, projector), width = map(Scope, VISION_PREFIXES), vision.width
    joined = width * vision.merge**2

    def block(scope: Scope) -> BlockWeights:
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
