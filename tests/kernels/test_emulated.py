"""Instruction sets that this machine may lack, on emulators; and its own, under ASan and UBSan."""

import itertools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from matrices import FORMATS, assert_same_product, random_matrix, random_rows

from kimi_k3.kernels import library, matmul, with_kernels
from kimi_k3.kernels.cpu import kernels_on, products
from kimi_k3.kernels.formats import dequantize
from kimi_k3.offload.backends.cpu import DECODES_ON

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "kernels/native"
SHARED = ("dispatch", "indexer", "products", "rounding", "rows", "threads")


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


def build(folder, compiler, options, units):
    """The driver, with the files of some instruction sets, each under its own flags."""
    options = ["-std=c++17", "-ffp-contract=off", "-pthread", f"-I{NATIVE}", *options]
    sources = {NATIVE / f"{unit}.cc": flags for unit, flags in (dict.fromkeys(SHARED, ()) | units).items()}
    for source, flags in (sources | {HERE / "driver.cc": ()}).items():
        subprocess.run([compiler, *options, *flags, "-c", source], cwd=folder, check=True)
    subprocess.run([compiler, *options, *folder.glob("*.o"), "-o", folder / "driver"], check=True)
    return folder / "driver"


def output(*command, requests=b""):
    env = {"ASAN_OPTIONS": "detect_leaks=0", "PATH": os.environ["PATH"]}  # looking for leaks needs ptrace
    run = subprocess.run(command, input=requests, capture_output=True, env=env)
    assert (run.returncode, run.stderr.decode()) == (0, "")
    return np.frombuffer(run.stdout, np.float32)


def multiplied(command, form, matrix, x, counts, transposed=False):
    """The product of all of x, once the first rows of it have given the same bits by themselves."""
    rounded, rng, requests = x.dtype != np.float32, np.random.default_rng(0), b""
    for count in (len(x), *counts):
        sizes = np.array([FORMATS.index(form), *matrix.shape, count, rng.integers(64), rounded, transposed], np.int64)
        requests += b"".join(a.tobytes() for a in (sizes, x[:count].astype(np.float32), *jax.tree.leaves(matrix)))
    results = output(*command, requests=requests).reshape(-1, matrix.shape[transposed])
    np.testing.assert_array_equal(results, results[np.concatenate([np.arange(n) for n in (len(x), *counts)])])
    return results[: len(x)]


def on(kernels, x, matrix):
    return np.asarray(jax.jit(products.multiply)(x, [with_kernels(matrix, kernels_on(kernels))])[0])


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    require("g++")
    if platform.machine() != "x86_64":
        pytest.skip("builds the x86 kernels")
    options = [
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "-DK3_AVX512_BF16",
        "-DEMULATED_TILES",
    ]
    units = {
        "avx2": ["-mavx2", "-mfma"],
        "avx512": ["-mavx512f", "-mfma"],
        "avx512_bf16": ["-mavx512bw", "-mavx512bf16"],
    }
    units["amx"] = ["-mavx512bw", "-include", HERE / "emulated_tiles.h"]
    return build(tmp_path_factory.mktemp("sanitized"), "g++", options, units)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_odd_shapes_and_offsets_under_the_sanitizers(sanitized, dtype):
    shapes = [(1, 1), (2, 31), (33, 33), (5, 255), (67, 1057), (3, 4099)]
    for form, shape in itertools.product(FORMATS, shapes):
        x = random_rows(140, matrix := random_matrix(form, *shape)).astype(dtype)
        for kernels in set(library.instruction_sets()) - {"amx"}:
            result = multiplied([sanitized, kernels], form, matrix, x, (1, 2, 3, 4, 5, 6, 7, 13, 132, 133))
            np.testing.assert_array_equal(result, on(kernels, x, matrix))


@pytest.mark.slow
@pytest.mark.skipif("avx512" not in library.instruction_sets(), reason="the emulated tiles need AVX-512")
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_amx_on_emulated_tiles_has_float32_accuracy(sanitized, dtype):
    for form, shape in itertools.product(FORMATS[1:], [(1, 1), (33, 33), (290, 70), (17, 1100)]):
        x = random_rows(530 if shape[1] < 100 else 70, matrix := random_matrix(form, *shape)).astype(dtype)
        result = multiplied([sanitized, "amx"], form, matrix, x, (1, 15, 16, 17, 33, 49))
        assert_same_product(result, x.astype(np.float64) @ np.asarray(dequantize(matrix), np.float64).T)


@pytest.mark.slow
@pytest.mark.skipif("avx512" not in library.instruction_sets(), reason="the emulated tiles need AVX-512")
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_transposed_product_on_emulated_tiles_has_float32_accuracy(sanitized, dtype):
    for form, shape in itertools.product(FORMATS, [(1, 1), (33, 49), (70, 760), (17, 1100), (1100, 70)]):
        matrix = random_matrix(form, *shape)
        x = np.random.default_rng(1).standard_normal((270 if shape[0] < 100 else 40, shape[0])).astype(dtype)
        x[3] = 0
        result = multiplied([sanitized, "amx"], form, matrix, x, (1, 6, 7, 12, 17, 18, 34), transposed=True)
        true = x.astype(np.float64) @ np.asarray(dequantize(matrix), np.float64)
        assert np.abs(result - true).max() <= 2e-6 * np.abs(true).max()  # which two terms would miss


@pytest.mark.slow
def test_neon_has_the_bits_of_this_cpu(sanitized, tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    command = "qemu-aarch64", build(tmp_path, "aarch64-linux-gnu-g++", ["-O3", "-static"], {"neon": []}), "neon"
    sets = {DECODES_ON[kernels] for kernels in library.instruction_sets()}
    for form, shape in itertools.product(FORMATS, [(3, 20), (37, 1100)]):
        x = random_rows(140, matrix := random_matrix(form, *shape))
        result = multiplied(command, form, matrix, x, (1, 2, 3, 4, 5, 6, 7, 23))
        assert_same_product(result, np.asarray(jax.jit(matmul)(x, matrix)))
        np.testing.assert_array_equal(result, on(min(sets), x, matrix))
    others = output(*command, "others")
    assert np.isfinite(others).all()
    assert np.count_nonzero(others) > 300_000
    for kernels in sets:
        np.testing.assert_array_equal(others, output(sanitized, kernels, "others"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
@pytest.mark.parametrize(("model", "best"), [("Haswell", "b'avx2'"), ("Nehalem", "None")])
def test_the_installed_library_loads_and_chooses_on_older_cpus(model, best):
    require("qemu-x86_64")
    script = (
        f"import ctypes; name = ctypes.CDLL({library.library_path()!r}).k3_instruction_set; "
        "name.restype = ctypes.c_char_p; print(name(0))"
    )
    command = ["qemu-x86_64", "-cpu", model, Path(sys.executable).resolve(), "-S", "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == best
