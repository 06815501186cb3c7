"""A few of the kills and failed writes that `support/faults.py` makes by the thousand."""

import faults
import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("job", "count"), [("download", 12), ("int8", 12), ("sweep", 4), ("chat", 4)])
def test_the_run_after_a_fault_gives_the_same_bits(hub, tmp_path, job, count):
    faults.prepare(tmp_path)
    outcomes = list(faults.campaign(tmp_path, job, count, seed=1))
    assert [outcome for outcome in outcomes if not outcome["same"]] == []
    assert {outcome["mode"] for outcome in outcomes if outcome["stopped"]} == set(faults.MODES)
