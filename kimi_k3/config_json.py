"""The fields of `config.json` and `preprocessor_config.json` that are read, under the files' own names."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from kimi_k3.errors import K3Error

MODEL_TYPES = ("kimi_k3", "kimi_k31", "kimi_linear")
MAX_LAYERS = 4096


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _require_false(flag: bool) -> bool:
    if flag:
        raise ValueError
    return flag


def _require_square(sides: list[int]) -> list[int]:
    if len(set(sides)) > 1 or any(side <= 0 for side in sides):
        raise ValueError
    return sides


def _expecting(words: str, **limits: Any) -> Any:
    """A refusal says that the field "must be" these words."""
    return Field(description=words, **limits)


Size = Annotated[int, _expecting("a positive integer", gt=0, lt=2**31)]
Count = Annotated[int, _expecting("an integer of 0 or more", ge=0, lt=2**31)]
Number = Annotated[float, _expecting("a number", gt=-1e38, lt=1e38, allow_inf_nan=False)]
Epsilon = Annotated[float, _expecting("a number of 0 or more", ge=0, lt=1e38, allow_inf_nan=False)]
Flag = Annotated[bool, _expecting("true or false")]
Off = Annotated[bool, AfterValidator(_require_false), _expecting("false")]
Integers = Annotated[list[int], BeforeValidator(_as_list), _expecting("integers")]
Square = Annotated[list[int], BeforeValidator(_as_list), AfterValidator(_require_square), _expecting("a square")]
Mean = Annotated[float, Field(gt=-1e6, lt=1e6, allow_inf_nan=False)]
Deviation = Annotated[float, Field(gt=1e-6, lt=1e6, allow_inf_nan=False)]


class Section(BaseModel):
    """A JSON object. No value is converted, other keys are passed over, and a null counts as absent."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True, protected_namespaces=())
    FILE: ClassVar[str] = "config.json"
    PREFIX: ClassVar[str] = ""  # of its keys, in a refusal

    @classmethod
    def read(cls, raw: Any) -> Self:
        """From a whole parsed file."""
        if not isinstance(raw, Mapping):
            raise K3Error(f"{cls.FILE} must hold an object, not {raw!r:.80}.")
        return cls.model_validate(raw)

    @classmethod
    def fields_given(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in raw.items() if value is not None}

    @model_validator(mode="wrap")
    @classmethod
    def _name_the_fault(cls, raw: Any, validate: ValidatorFunctionWrapHandler) -> Self:
        if not isinstance(raw, Mapping):
            raise ValueError  # which the enclosing section words, since it knows the key
        given = cls.fields_given(raw)
        try:
            return validate(given)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            if key not in given:
                raise K3Error(f"{cls.FILE} lacks {cls.PREFIX}{key}.") from error
            expected = cls.model_fields[key].description or "an object"
            if (fault := error.errors()[0])["type"] == "less_than" and type(given[key]) is int:
                expected += f" below {fault['ctx']['lt']}"
            raise K3Error(f"{cls.FILE}: {cls.PREFIX}{key} must be {expected}, not {given[key]!r:.80}.") from error


class LinearAttention(Section):
    kda_layers: Integers = []  # numbered from 1
    num_heads: Size
    head_dim: Size
    short_conv_kernel_size: Size
    gate_lower_bound: Annotated[Number | None, _expecting("a number")] = None
    use_full_rank_gate: Flag = False


class SparseAttention(Section):
    """K3.1's `dsa_config`. Engines differ in their defaults for the sizes and the norm, so those are required."""

    PREFIX: ClassVar[str] = "dsa_config."

    dsa_layers: Integers  # numbered from 1
    index_topk: Size
    index_num_heads: Size
    index_head_dim: Size
    index_k_norm_type: Annotated[Literal["layernorm"], _expecting("layernorm")]
    index_norm_eps: Annotated[Epsilon | None, _expecting("a number of 0 or more")] = None
    index_rope_dim: Annotated[int, _expecting("0, since rotary positions are not supported", ge=0, le=0)] = 0
    index_topk_freq: Annotated[int, _expecting("1, since layers cannot share their keys here", ge=1, le=1)] = 1
    index_skip_topk_offset: Count = 1  # which has no effect at that frequency
    indexer_use_fp8: Off = False

    @classmethod
    def fields_given(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        """Any other key could change which positions are kept."""
        given = super().fields_given(raw)
        if unknown := given.keys() - cls.model_fields.keys():
            known = ", ".join(cls.model_fields)
            raise K3Error(f"{cls.FILE}: dsa_config has the unknown key {min(unknown)!r:.60}. Its keys are {known}.")
        return given


class SavedByTransformers(Section):
    """The keys of transformers' `KimiLinearConfig` that Moonshot's file lacks."""

    # Other names that it takes for a key, and its defaults where ours differ and no tensor's shape would tell.
    ALIASES: ClassVar[dict[str, str]] = {
        "n_group": "num_expert_group",
        "n_shared_experts": "num_shared_experts",
        "norm_topk_prob": "moe_renormalize",
        "num_experts_per_tok": "num_experts_per_token",
        "num_local_experts": "num_experts",
    }
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "first_k_dense_replace": 1,
        "num_shared_experts": 1,
        "qk_rope_head_dim": 64,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 2.446,
    }

    num_hidden_layers: Size
    layer_types: Annotated[
        list[Literal["linear_attention", "full_attention"]], _expecting("a list of linear_attention and full_attention")
    ]
    linear_num_heads: Size = 32
    linear_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    attention_bias: Off = False

    @classmethod
    def translate(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Into Moonshot's keys. Where a file has both, the same one counts as in transformers."""
        if "layer_types" not in given or ("linear_attn_config" in given and "linear_head_dim" not in given):
            return given
        saved = cls.model_validate(given)
        _require_one_for_each_layer("layer_types", saved.layer_types, saved.num_hidden_layers)
        aliased = {key: given[alias] for alias, key in cls.ALIASES.items() if alias in given}
        fields = cls.DEFAULTS | aliased | given
        if fields.get("num_experts_per_token") == 1 and fields.get("moe_renormalize", True):
            raise K3Error(
                "config.json is from transformers, and has moe_renormalize with one expert a token. transformers "
                "then gives that expert the weight 1, and Moonshot's code, which is followed here, its score."
            )
        if isinstance(linear := given.get("linear_attn_config", {}), Mapping):
            sizes = {"num_heads": saved.linear_num_heads, "head_dim": saved.linear_head_dim}
            sizes["short_conv_kernel_size"] = saved.linear_conv_kernel_dim
            kda_layers = [number for number, kind in enumerate(saved.layer_types, 1) if kind == "linear_attention"]
            fields["linear_attn_config"] = {**sizes, **linear, "kda_layers": kda_layers}
        return fields


def _require_one_for_each_layer(key: str, kinds: Sequence[str], layers: int) -> None:
    if len(kinds) != layers:
        raise K3Error(f"config.json: {key} has {len(kinds)} entries, and num_hidden_layers is {layers}.")


class Text(Section):
    """K3's `text_config`, or all of Kimi-Linear's file."""

    mla_use_nope: Flag = True
    linear_attn_config: LinearAttention
    num_hidden_layers: Size
    hidden_size: Size
    vocab_size: Size
    max_position_embeddings: Count = 0
    model_max_length: Size = 1 << 20
    rms_norm_eps: Epsilon = 1e-6
    attn_res_block_size: Count = 0
    eos_token_id: Integers = []

    intermediate_size: Size
    hidden_act: Annotated[Literal["silu", "situ"], _expecting("silu or situ")] = "silu"
    activation_situ_beta: Number = 0.0
    activation_situ_linear_beta: Number = 0.0

    num_attention_heads: Size
    q_lora_rank: Count = 0
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Count = 0
    v_head_dim: Size
    mla_use_output_gate: Flag = False
    dsa_config: SparseAttention | None = None

    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    mlp_layer_types: Annotated[list[Literal["dense", "sparse"]] | None, _expecting("a list of dense and sparse")] = None
    num_experts: Size
    num_experts_per_layer: Annotated[list[int] | None, _expecting("a list of integers")] = None
    num_experts_per_token: Size
    routed_expert_hidden_size: Count = 0
    latent_moe_use_norm: Flag = False
    moe_intermediate_size: Size
    num_shared_experts: Count = 0
    moe_router_activation_func: Annotated[Literal["sigmoid", "softmax"], _expecting("sigmoid or softmax")] = "sigmoid"
    moe_renormalize: Flag = True
    routed_scaling_factor: Number = 1.0
    num_expert_group: Size = 1
    topk_group: Size = 1

    @classmethod
    def fields_given(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        given = SavedByTransformers.translate(super().fields_given(raw))
        if given.get("max_position_embeddings"):
            given.pop("model_max_length", None)  # which is then unused, and may be 1e30 for "no limit"
        return given

    @property
    def moe_layers(self) -> tuple[int, ...]:
        if self.mlp_layer_types is not None:
            return tuple(layer for layer, kind in enumerate(self.mlp_layer_types) if kind == "sparse")
        layers = range(self.first_k_dense_replace, self.num_hidden_layers)
        return tuple(layer for layer in layers if layer % self.moe_layer_freq == 0)

    @model_validator(mode="after")
    def _require_a_model_that_runs(self) -> Self:
        if not self.mla_use_nope:
            raise K3Error("config.json sets mla_use_nope to false; rotary positions are not supported.")
        if self.num_hidden_layers > MAX_LAYERS:
            raise K3Error(f"config.json: num_hidden_layers is {self.num_hidden_layers}; the limit is {MAX_LAYERS}.")
        if self.mlp_layer_types is not None:
            _require_one_for_each_layer("mlp_layer_types", self.mlp_layer_types, self.num_hidden_layers)
        experts = self.num_experts
        top_k = self.num_experts_per_token
        groups = self.num_expert_group
        if top_k > experts:
            raise K3Error(f"config.json: num_experts_per_token ({top_k}) exceeds num_experts ({experts}).")
        if groups > self.topk_group and (experts % groups or experts < 2 * groups):
            raise K3Error(
                f"config.json: {experts} experts do not form {groups} equal groups of two or more (num_expert_group)."
            )
        return self

    @model_validator(mode="after")
    def _require_experts_for_each_layer(self) -> Self:
        if (counts := self.num_experts_per_layer) is None:
            return self
        key = "config.json: num_experts_per_layer"
        if len(counts) != self.num_hidden_layers:
            raise K3Error(f"{key} has {len(counts)} numbers, and there are {self.num_hidden_layers} layers.")
        if self.num_expert_group > self.topk_group:
            raise K3Error(f"{key} cannot go with groups of experts (num_expert_group).")
        moe_layers, least, most = set(self.moe_layers), self.num_experts_per_token, self.num_experts
        for layer, count in enumerate(counts):
            if layer not in moe_layers and count:
                raise K3Error(f"{key} must be 0 for layer {layer}, which is dense, not {count}.")
            if layer in moe_layers and not least <= count <= most:
                raise K3Error(
                    f"{key} must be from num_experts_per_token ({least}) to num_experts ({most}) for layer {layer}, "
                    f"not {count}."
                )
        return self

    @model_validator(mode="after")
    def _require_sparse_mla(self) -> Self:
        if self.dsa_config is None:
            return self
        if not self.q_lora_rank:
            raise K3Error(
                "config.json has a dsa_config and no q_lora_rank, though the indexer reads the query's latent."
            )
        full = sorted(set(range(1, self.num_hidden_layers + 1)) - set(self.linear_attn_config.kda_layers))
        if sorted(self.dsa_config.dsa_layers) != full:
            raise K3Error(
                f"config.json: dsa_config.dsa_layers must be the MLA layers, counted from 1, which are {full!r:.120}; "
                f"not {self.dsa_config.dsa_layers!r:.120}."
            )
        return self


class TextFile(Section):
    """What `config.json` says of the language model."""

    text_config: Text
    eos_token_id: Integers = []

    @classmethod
    def fields_given(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        text = raw.get("text_config", raw)
        if isinstance(text, Mapping):
            _refuse_other_models(raw, text)  # before a field that they lack is named
        return super().fields_given({**raw, "text_config": text})


def _refuse_other_models(outer: Mapping[str, Any], text: Mapping[str, Any]) -> None:
    model_type = outer.get("model_type")
    model_types = model_type, text.get("model_type") or model_type
    for found in model_types:
        if found not in MODEL_TYPES:
            raise K3Error(f"config.json has model_type {found!r:.80}; supported are {', '.join(MODEL_TYPES)}.")
    if text.get("dsa_config") is None and ("kimi_k31" in model_types or outer.get("dsa_config") is not None):
        raise K3Error("config.json is Kimi K3.1's, and lacks text_config.dsa_config, which describes its attention.")


class Tower(Section):
    activation_func: Annotated[Literal["gelu_pytorch_tanh"], _expecting("gelu_pytorch_tanh")] = "gelu_pytorch_tanh"
    mm_projector_type: Annotated[Literal["patchmergerv2"], _expecting("patchmergerv2")] = "patchmergerv2"
    norm_type: Annotated[Literal["rmsnorm"], _expecting("rmsnorm")] = "rmsnorm"
    pos_emb_interpolation_mode: Annotated[Literal["bilinear"], _expecting("bilinear")] = "bilinear"
    projector_hidden_act: Annotated[Literal["gelu"], _expecting("gelu")] = "gelu"
    attn_bias: Off = False
    linear_bias: Off = False
    patch_embed_proj_bias: Off = False

    vt_num_hidden_layers: Size
    vt_hidden_size: Size
    vt_num_attention_heads: Size
    qkv_hidden_size: Annotated[Size | None, _expecting("a positive integer")] = None
    vt_intermediate_size: Size
    init_pos_emb_height: Size
    init_pos_emb_width: Size
    patch_size: Size
    merge_kernel_size: Square = []
    projector_ln_eps: Epsilon = 1e-5

    @property
    def attention_width(self) -> int:
        return self.qkv_hidden_size or self.vt_hidden_size

    @model_validator(mode="after")
    def _require_whole_heads(self) -> Self:
        heads = self.vt_num_attention_heads
        if self.attention_width % (4 * heads):
            raise K3Error(f"config.json: vt_num_attention_heads must be a divisor of qkv_hidden_size / 4, not {heads}.")
        return self


class VisionFile(Section):
    """What `config.json` says of the vision tower."""

    vision_config: Tower
    media_placeholder_token_id: Size


class PreprocessorSection(Section):
    """What the file lacks is as in K3's."""

    FILE: ClassVar[str] = "preprocessor_config.json"


class Chessboard(PreprocessorSection):
    pattern: Annotated[Literal["chessboard"], _expecting("chessboard")] = "chessboard"
    chessboard_square_size: Size = 8
    chessboard_white_value: Number = 255.0
    chessboard_gray_value: Number = 180.0
    chessboard_square_on_top_left: Flag = True


class Media(PreprocessorSection):
    fixed_output_tokens: Annotated[None, _expecting("null")] = None
    in_patch_limit: Size = 65_536
    patch_limit_on_one_side: Size = 512
    image_mean: Annotated[list[Mean], _expecting("three numbers", min_length=3, max_length=3)] = [0.5] * 3
    image_std: Annotated[list[Deviation], _expecting("three numbers above 0", min_length=3, max_length=3)] = [0.5] * 3
    transparent_bg_config: Chessboard | None = None
    transparent_bg_fill_stage: Annotated[Literal["after_resize"], _expecting("after_resize")] = "after_resize"

    @classmethod
    def fields_given(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        """For the background alone a null differs from absence: it means that there is none."""
        given = super().fields_given({"transparent_bg_config": {}, **raw})
        if "transparent_bg_config" not in given:
            given.pop("transparent_bg_fill_stage", None)
        return given


class PreprocessorFile(PreprocessorSection):
    media_proc_cfg: Media

    @classmethod
    def fields_given(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        return super().fields_given({"media_proc_cfg": {}, **raw})
