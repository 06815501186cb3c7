from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from tiny import quiet

from kimi_k3.offload.backends.cpu import backend_on
from kimi_k3.offload.backends.cuda import CUDA
from kimi_k3.offload.runner.batch import Chunk, Sequence
from kimi_k3.offload.runner.groups import grouped
from kimi_k3.offload.runner.spec import released_spec


def layout(backend, sizes):
    sequence = Sequence(released_spec(quiet().config, backend))
    groups = grouped(Chunk(sequence, 0, np.zeros(tokens, np.int32), rows) for tokens, rows in sizes)
    return [
        (group.kernels.name, group.rows, [(member.start, member.rows) for member in group.members]) for group in groups
    ]


def test_short_chunks_take_few_rows_and_decoding_has_its_own_groups_and_kernels():
    assert layout(backend_on("amx"), [(5, 128), (128, 128), (9, 128), (1, 1), (1, 1), (1, 128)]) == [
        ("amx", 256, [(0, 8), (8, 128), (136, 32)]),
        ("avx512", 8, [(0, 1), (1, 1)]),
        ("amx", 8, [(0, 8)]),
    ]
    assert [rows for _, rows, _ in layout(backend_on("avx2"), [(128, 128)] * 5 + [(1, 1)] * 33)] == [512, 128, 32, 1]


def test_other_kernels_keep_one_shape_for_a_chunk():
    assert layout(CUDA, [(5, 512), (7, 512), (1, 1), (1, 1)]) == [
        *[("cuda", 512, [(0, 512)])] * 2,
        ("cuda decoding", 8, [(0, 1), (1, 1)]),
    ]


def test_a_group_and_its_members_are_frozen():
    [group] = grouped([Chunk(Sequence(released_spec(quiet().config, CUDA)), 0, np.zeros(5, np.int32), 8)])
    for layout_part, name in (group, "rows"), (group, "stream"), (group.members[0], "start"):
        with pytest.raises(FrozenInstanceError):
            setattr(layout_part, name, 0)
    assert isinstance(group.members, tuple)
