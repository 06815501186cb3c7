"""A few of the kills and failed writes that `support/faults.py` makes by the thousand."""

import faults
import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("job", "count"), [("download", 12), ("int8", 12), ("sweep", 4), ("chat", 4)])
def test_the_run_after_a_fault_gives_the_same_bits(hub, tmp_path, job, count):
    """A job goes on when a write that only tidies up fails. Which step that is varies with the number of files that
    tensorstore makes. So the trials go on past `count`, until each kind of fault has stopped the job."""
    faults.prepare(tmp_path)
    stopped_by = set()
    for tried, outcome in enumerate(faults.campaign(tmp_path, job, 5 * count, seed=1), start=1):
        assert outcome["same"], outcome
        if outcome["stopped"]:
            stopped_by.add(outcome["mode"])
        if tried >= count and stopped_by == set(faults.MODES):
            break
    assert stopped_by == set(faults.MODES)
