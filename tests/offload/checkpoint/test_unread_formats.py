"""A quantised format that is not read is named, by `load` and by `download`, from the config or the tensors alone."""

import ml_dtypes
import numpy as np
import pytest
from installs import install
from safetensors.numpy import load_file, save_file
from tiny import LAYER, edit_json, quiet, shard

from kimi_k3 import K3Error

MATRIX = f"{LAYER}.1.block_sparse_moe.experts.0.w1"
F8 = ml_dtypes.float8_e4m3fn


def compressed(layout, **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": {"weights": weights}}}


def assert_refused(folder, hub, name):
    hub.serve(folder)
    for attempt in (lambda: quiet(folder), install):
        with pytest.raises(K3Error, match=f"is in {name}.*, a format that is not read"):
            attempt()
    header_bytes = {name: 8 + int.from_bytes(data[:8], "little") for name, data in hub.files.items()}
    assert all(request.stop <= header_bytes[request.name] for request in hub.seen("range"))


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("NVFP4", compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16)),
        ("NVFP4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        ("FP8", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("FP8", compressed("float-quantized", type="float", num_bits=8)),
        ("AWQ", {"quant_method": "awq", "bits": 4}),
        ("GPTQ", {"quant_method": "gptq", "bits": 4}),
        ("bitsandbytes", {"quant_method": "bitsandbytes", "load_in_4bit": True}),
        ("int4 compressed-tensors", compressed("pack-quantized", type="int", num_bits=4, group_size=32)),
        ("quark", {"quant_method": "quark"}),
    ],
)
def test_by_the_config(folder, hub, name, quantization):
    edit_json(folder / "config.json", lambda config: config["text_config"].update(quantization_config=quantization))
    assert_refused(folder, hub, name)
    assert not hub.seen("range")


def test_mlx_by_its_config(folder, hub):
    edit_json(folder / "config.json", lambda config: config.update(quantization={"bits": 4, "mode": "mxfp4"}))
    assert_refused(folder, hub, "MLX")


@pytest.mark.parametrize(
    ("name", "types"),
    [
        ("NVFP4", {"weight_global_scale": np.float32}),  # beside tensors that would pass for MXFP4
        ("NVFP4", {"weight_scale": F8}),
        ("NVFP4", {"weight": np.uint8, "weight_scale": F8, "weight_scale_2": np.float32}),
        ("FP8", {"weight": F8, "weight_scale_inv": np.float32}),
        ("FP8", {"weight": F8}),
        ("AWQ", {"qweight": np.int32, "qzeros": np.int32, "scales": np.float16}),
        ("GPTQ", {"qweight": np.int32, "g_idx": np.int32, "scales": np.float16}),
        ("bitsandbytes", {"weight": np.uint8, "weight.absmax": np.float32}),
        ("MLX", {"weight": np.uint32, "scales": np.uint8}),
        ("int4", {"weight_packed": np.int32}),
    ],
)
def test_by_the_tensors(folder, hub, name, types):
    tensors = load_file(shard(folder, 1))
    tensors |= {f"{MATRIX}.{ending}": np.zeros((2, 2), dtype) for ending, dtype in types.items()}
    save_file(tensors, shard(folder, 1))
    assert_refused(folder, hub, name)
