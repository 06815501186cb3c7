"""Instruction sets that this machine may lack, under qemu-user; and its own, under ASan and UBSan."""

import itertools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matrices import FORMATS, assert_same_product, random_matrix, random_rows

from kimi_k3.kernels import cpu, matmul, with_kernels

NATIVE = Path(__file__).parents[2] / "kernels/native"


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


def request(form, matrix, x, misalignment=0):
    sizes = np.array([FORMATS.index(form), *matrix.shape, len(x), misalignment], np.int64)
    return b"".join(array.tobytes() for array in (sizes, x, *jax.tree.leaves(matrix)))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds the x86 kernels")
def test_odd_shapes_and_offsets_under_the_sanitizers(tmp_path):
    require("g++")
    options = ["-std=c++17", "-O1", "-ffp-contract=off", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    units = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma"], "dispatch": []}
    for unit, flags in units.items():
        subprocess.run(["g++", *options, *flags, "-c", NATIVE / f"{unit}.cc"], cwd=tmp_path, check=True)
    sources = [Path(__file__).with_name("driver.cc"), *tmp_path.glob("*.o")]
    subprocess.run(["g++", *options, f"-I{NATIVE}", *sources, "-o", tmp_path / "driver"], check=True)

    rng, requests, wanted = np.random.default_rng(0), [], []
    shapes = [(1, 1), (2, 31), (33, 33), (5, 255), (67, 1057), (3, 4099)]
    for form, shape in itertools.product(FORMATS, shapes):
        matrix = random_matrix(form, *shape)
        x = random_rows(140, matrix)
        product = np.asarray(jax.jit(matmul)(x, with_kernels(matrix, cpu.instruction_sets()[0])))
        for count in (1, 2, 3, 4, 5, 6, 7, 13, 132, 133, 140):
            requests.append(request(form, matrix, x[:count], rng.integers(64)))
            wanted.append(product[:count].tobytes())
    for place in range(len(cpu.instruction_sets())):
        command, env = [tmp_path / "driver", str(place)], {"ASAN_OPTIONS": "detect_leaks=0"}  # that needs ptrace
        run = subprocess.run(command, input=b"".join(requests), capture_output=True, env=env)
        assert (run.returncode, run.stderr.decode()) == (0, cpu.instruction_sets()[place])
        assert run.stdout == b"".join(wanted)


def test_neon_equals_plain_jax_and_has_the_bits_of_this_cpu(tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    sources = [Path(__file__).with_name("driver.cc"), NATIVE / "dispatch.cc", NATIVE / "neon.cc"]
    options = ["-std=c++17", "-O3", "-ffp-contract=off", "-static", f"-I{NATIVE}", "-o", tmp_path / "driver"]
    subprocess.run(["aarch64-linux-gnu-g++", *options, *sources], check=True)

    for form, shape in itertools.product(FORMATS, [(3, 20), (37, 1100)]):
        matrix = random_matrix(form, *shape)
        x, counts = random_rows(140, matrix), (1, 2, 3, 4, 5, 6, 7, 23, 140)
        requests = b"".join(request(form, matrix, x[:count]) for count in counts)
        run = subprocess.run(["qemu-aarch64", tmp_path / "driver"], input=requests, capture_output=True, check=True)
        assert run.stderr == b"neon"
        results = np.frombuffer(run.stdout, np.float32).reshape(-1, shape[0])
        rows = np.concatenate([np.arange(count) for count in counts])
        assert_same_product(results, np.asarray(jax.jit(matmul)(x, matrix))[rows])
        native = jax.jit(matmul)(x, with_kernels(matrix, cpu.instruction_sets()[0]))
        np.testing.assert_array_equal(results, np.asarray(native)[rows])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
@pytest.mark.parametrize(("model", "best"), [("Haswell", "b'avx2'"), ("Nehalem", "None")])
def test_the_installed_library_loads_and_chooses_on_older_cpus(model, best):
    require("qemu-x86_64")
    script = (
        f"import ctypes; name = ctypes.CDLL({cpu.library_path()!r}).k3_instruction_set; "
        "name.restype = ctypes.c_char_p; print(name(0))"
    )
    command = ["qemu-x86_64", "-cpu", model, Path(sys.executable).resolve(), "-S", "-c", script]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == best
