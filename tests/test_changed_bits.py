"""Work that was saved under other arithmetic, by an earlier release or on another instruction set, goes on."""

import pytest
from studies import corpus
from tiny import K3, close, expected, ids, on_instruction_set, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate
from kimi_k3.experiments.sweep import resuming
from kimi_k3.kernels import library

SETS = library.instruction_sets()


def test_saved_state_moves_between_instruction_sets_but_not_to_plain_jax(tmp_path, monkeypatch):
    greedy, model = expected()["prompt5.greedy_ids"].tolist(), quiet()
    model.generate(ids("prompt5"), max_tokens=2, ignore_eos=True, reuse=True)
    model.save_state(tmp_path / "state")
    on_instruction_set(SETS[-1], monkeypatch)
    (model := quiet()).load_state(tmp_path / "state")
    result = model.generate([*ids("prompt5"), *greedy[:2]], max_tokens=4, ignore_eos=True, reuse=True)
    assert (result.stats.cached_tokens, result.token_ids) == (6, greedy[2:6])
    with pytest.raises(K3Error, match="another variant"):
        quiet(kernels="jax").load_state(tmp_path / "state")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["nothing", "release", *["kernels"] * (len(SETS) > 1)])
def test_a_sweep_that_crosses_a_change_says_so(tmp_path, monkeypatch, change):
    path = corpus(tmp_path, [ids("prompt37"), ids("prompt5")])

    def run(out):
        return ablate(K3, path, out=tmp_path / out, top_k=[2], progress=False)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        save = resuming.ResumableRun._save

        def save_and_stop(self, place, arrays):
            if change == "release":
                self.progress.pop("arithmetic", None)
            save(self, place, arrays)
            if place["layer"] == 3:
                raise KeyboardInterrupt

        patch.setattr(resuming, "SAVE_SECONDS", 0)
        patch.setattr(resuming.ResumableRun, "_save", save_and_stop)
        if change == "kernels":
            on_instruction_set(SETS[-1], patch)
        run("resumed")
    resumed, fresh = run("resumed"), run("fresh")
    close(resumed.summary["arms"][1]["kl_mean"], fresh.summary["arms"][1]["kl_mean"], 1e-4)
    places = [(own["document"], own["layer"]) for own in resumed.summary["arithmetic"]]
    assert places == [(0, 0), *[(0, 3)] * (change != "nothing")]
    for text in resumed.summary.get("note", ""), resumed.text, (resumed.out / "report.html").read_text():
        assert ("rounds differently, from document 0, layer 3" in text) == (change != "nothing")
    assert run("resumed").summary["arithmetic"] == resumed.summary["arithmetic"]
