"""What a model holds beside its weights is in its plans for as long as it is held."""

import pytest
from decoding import ask
from tiny import quiet

from kimi_k3 import K3Error
from kimi_k3.offload.generation.promises import grammar_bytes
from kimi_k3.offload.memory.demand import Demand


def process_bytes(model):
    with model.runtime.turn():
        return model.runtime.outlook()[1].needs.process_bytes


def test_lasting_demands_add_up_and_a_library_counts_once():
    model = quiet()
    before = process_bytes(model)
    for _ in range(2):
        model.runtime.make_room_for(Demand(host_bytes=1000))
        model.runtime.make_room_for_grammars()
    assert process_bytes(model) == before + 2000 + grammar_bytes(model.config)


def test_a_call_that_was_refused_leaves_no_demand_behind():
    model = quiet()
    before = process_bytes(model)
    with pytest.raises(K3Error, match="Raise --memory"):
        model.runtime.run([ask(model, [1])], beside=Demand(host_bytes=1 << 50))
    assert process_bytes(model) == before
