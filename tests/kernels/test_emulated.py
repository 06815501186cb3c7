"""Instruction sets that this machine may lack, under qemu-user."""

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


def test_neon_equals_plain_jax_and_has_the_bits_of_this_cpu(tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    sources = [Path(__file__).with_name("driver.cc"), NATIVE / "dispatch.cc", NATIVE / "neon.cc"]
    options = ["-std=c++17", "-O3", "-ffp-contract=off", "-static", f"-I{NATIVE}", "-o", tmp_path / "driver"]
    subprocess.run(["aarch64-linux-gnu-g++", *options, *sources], check=True)

    for form, shape in itertools.product(FORMATS, [(3, 20), (37, 1100)]):
        matrix = random_matrix(form, *shape)
        x, counts = random_rows(140, matrix), (1, 2, 3, 4, 5, 6, 7, 23, 140)
        weights = b"".join(array.tobytes() for array in jax.tree.leaves(matrix))
        requests = b"".join(
            np.array([FORMATS.index(form), *matrix.shape, count], np.int64).tobytes() + x[:count].tobytes() + weights
            for count in counts
        )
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
