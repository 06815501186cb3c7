from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.offload.backends import PLAIN_JAX
from kimi_k3.offload.backends.cpu import backend_on
from kimi_k3.offload.backends.cuda import CUDA
from kimi_k3.offload.runner.batch import Chunk, Sequence
from kimi_k3.offload.runner.groups import grouped
from kimi_k3.offload.runner.spec import released_spec


def chunks_of(backend, sizes, **options):
    spec = released_spec(K3, backend)
    return [Chunk(Sequence(spec), 0, np.zeros(tokens, np.int32), rows, **options) for tokens, rows in sizes]


def layout(backend, sizes, most_rows=512):
    groups = grouped(chunks_of(backend, sizes), most_rows)
    return [(group.kernels.name, group.rows, [member.start for member in group.members]) for group in groups]


def test_short_chunks_take_few_rows_and_decoding_has_its_own_groups_and_kernels():
    assert layout(backend_on("amx"), [(5, 128), (128, 128), (9, 128), (1, 1), (1, 1), (1, 128)]) == [
        ("amx", 256, [0, 5, 133]),
        ("avx512", 8, [0, 1]),
        ("amx", 8, [0]),
    ]
    assert [rows for _, rows, _ in layout(backend_on("avx2"), [(128, 128)] * 5 + [(1, 1)] * 33)] == [512, 128, 32, 1]


def test_a_gpus_chunks_begin_scan_chunks_and_plain_jax_has_one_shape():
    assert layout(CUDA, [(5, 512), (17, 512), (3, 512), (1, 1), (1, 1)]) == [
        ("cuda", 128, [0, 16, 48]),
        ("cuda decoding", 8, [0, 1]),
    ]
    assert layout(PLAIN_JAX, [(5, 128), (100, 128), (30, 128)]) == [("jax", 128, [0, 5]), ("jax", 128, [0])]


@pytest.mark.parametrize("backend", [CUDA, backend_on("avx2"), PLAIN_JAX], ids=repr)
@pytest.mark.parametrize("most_rows", [512, 2048])
def test_short_prompts_take_the_rows_of_one_long_prompt(backend, most_rows):
    assert sum(rows for _, rows, _ in layout(backend, [(32, 128)] * 128, most_rows)) == 4096


@given(st.lists(st.integers(1, 128), max_size=100), st.sampled_from([CUDA, backend_on("avx2"), PLAIN_JAX]))
def test_the_plan_counts_the_rows_that_the_groups_have(lengths, backend):
    spec = released_spec(K3, backend)
    chunks = [Chunk(Sequence(spec), 0, np.zeros(tokens, np.int32), 128) for tokens in lengths]
    groups = list(grouped(chunks, 512))
    assert sum(group.rows for group in groups) == backend.packing(128, 512).rows_for(lengths)
    assert [member.chunk for group in groups for member in group.members] == chunks
    for group in groups:
        held = np.concatenate([np.r_[member.tokens] for member in group.members])
        assert len(set(held)) == len(held) and held.max() < group.rows


def test_a_group_and_its_members_are_frozen():
    [group] = grouped(chunks_of(CUDA, [(5, 8)]), 512)
    for layout_part, name in (group, "rows"), (group, "stream"), (group.members[0], "start"):
        with pytest.raises(FrozenInstanceError):
            setattr(layout_part, name, 0)
    assert isinstance(group.members, tuple)
