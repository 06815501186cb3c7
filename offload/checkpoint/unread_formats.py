"""Recognising quantised formats that are not read, so that each is refused by its name.

Several share tensor names with MXFP4, and would give wrong numbers if they were taken for it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from kimi_k3.errors import K3Error

READ = "Only BF16, F32 and the release's MXFP4 (compressed-tensors) are read."
MXFP4 = "mxfp4-pack-quantized"
METHODS = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "fbgemm_fp8": "FP8", "nvfp4": "NVFP4"}  # by `quant_method`
# By the last part of a tensor's name. The first that is found decides: GPTQ has `scales`, and NVFP4 has FP8 scales.
ENDINGS = {
    "weight_global_scale": "NVFP4",
    "weight_scale_2": "NVFP4",
    "weight_scale_inv": "FP8",
    "g_idx": "GPTQ",
    "qweight": "AWQ or GPTQ",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_zero_point": "integer compressed-tensors",
    "scales": "MLX's quantised format",
}


class UnreadFormat(K3Error):
    def __init__(self, where: object, name: str, sign: str) -> None:
        super().__init__(f"{where} is in {name:.60}, a format that is not read: {sign}. {READ}")


def require_readable_config(where: object, raw: Mapping[str, Any]) -> None:
    """`raw` is the parsed `config.json`."""
    for section in (raw, _object(raw.get("text_config"))):
        if "bits" in _object(section.get("quantization")):
            raise UnreadFormat(where, ENDINGS["scales"], "config.json has `quantization`")
        if name := _named_by(_object(section.get("quantization_config"))):
            raise UnreadFormat(where, name, "config.json says so in its quantization_config")


def require_readable_tensors(where: object, types: Iterable[tuple[str, str]]) -> None:
    """`types` has each tensor's name and its type as safetensors spells it."""
    examples = {(name.rpartition(".")[2], dtype): name for name, dtype in types}
    for ending, format_name in ENDINGS.items():
        if found := [name for (last, _), name in examples.items() if last == ending]:
            raise UnreadFormat(where, format_name, f"it has {found[0]:.120}")
    is_packed = ("weight_packed", "U8") in examples
    for (last, dtype), name in examples.items():
        if dtype.startswith("F8") and dtype != "F8_E8M0":
            format_name = "NVFP4" if is_packed and last == "weight_scale" else "FP8"
            raise UnreadFormat(where, format_name, f"{name:.120} is {dtype:.20}, a type that is not read")
        if (last, dtype) == ("weight_packed", "I32"):
            raise UnreadFormat(where, "int4 or int8 compressed-tensors", f"{name:.120} is I32")


def _named_by(quantization: Mapping[str, Any]) -> str | None:
    """None for MXFP4, and for whatever the tensors alone must tell."""
    method = str(quantization.get("quant_method") or "").lower()
    if algorithm := quantization.get("quant_algo"):  # NVIDIA's ModelOpt
        return f"{algorithm} (ModelOpt)"
    if method not in ("", "mxfp4", "compressed-tensors"):
        return METHODS.get(method, method)
    for group in map(_object, _object(quantization.get("config_groups")).values() or [{}]):
        layout = str(group.get("format") or quantization.get("format") or "")
        if name := _compressed_tensors_name(layout, _object(group.get("weights"))):
            return name
    return None


def _compressed_tensors_name(layout: str, weights: Mapping[str, Any]) -> str | None:
    if layout == "dense":
        return None
    kind = weights.get("type"), weights.get("num_bits")
    if "nvfp4" in layout or (kind == ("float", 4) and weights.get("group_size") == 16):
        return "NVFP4"
    if kind == ("float", 8):
        return "FP8"
    if kind[0] == "int":
        return f"int{kind[1]} compressed-tensors"
    return None if layout in ("", MXFP4) else f"{layout} compressed-tensors"


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
