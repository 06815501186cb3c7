"""Studies and saved state go on with the same functions, whichever release and JAX stored them, and with no others."""

import json
from unittest import mock

import jax
import pytest
from functions import (
    MESSAGES,
    PROMPT,
    RIGHT,
    VECTOR,
    WRONG,
    damping,
    run_ablation,
    run_capture,
    save_state,
    with_functions,
    with_terms,
)
from samples import refill, stamps, unpack
from tiny import DATA, close, quiet

from kimi_k3 import Edit, K3Error, TopK, policies, router
from kimi_k3.experiments import write_report
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.terms import make_arms, name_arms
from kimi_k3.experiments.upgrades.settings import Given
from kimi_k3.offload import download
from kimi_k3.offload.upgrades import digests

STORED = json.loads((DATA / "functions-20bc4ac.json").read_text())
RELEASED = ["20bc4ac-jax0.10.2", "20bc4ac-jax0.5.0"]
PRESENT = "jax0.5.0"

under_its_jax = pytest.mark.skipif(jax.__version__ != STORED["jax"], reason="the text of programs follows JAX")


def resume(arms, out, jax_version=jax.__version__):
    """The history of a study that has the stored arms of those names, and the spec of the last."""
    runtime = quiet(kernels="jax", device="cpu").runtime
    given = {name: make_arms(name_arms([], {name: arms[name]}, {}), runtime.spec, runtime)[0] for name in arms}
    stored = {"version": 1, "jax": STORED["jax"], "arms": [STORED["arms"][name] for name in arms]}
    (out / "settings.json").write_text(json.dumps(stored))
    settings = {"jax": jax_version, "arms": [arm.describe(runtime.config) for arm in given.values()]}
    return Store(out).require_same(settings, Given(runtime.config, given))["history"], [*given.values()][-1].spec


@pytest.fixture
def other_texts(monkeypatch):
    """As another JAX would have it, no program has the text that it had."""
    digest_of = digests.digest_of
    monkeypatch.setattr(digests, "digest_of", lambda text: digest_of(f"{text} "))


@under_its_jax
@pytest.mark.parametrize("name", RIGHT)
def test_an_arm_that_was_right_resumes(name, tmp_path):
    history, spec = resume({name: RIGHT[name]}, tmp_path)
    assert history["unchecked"] == []
    assert digests.of_variant(quiet().config, spec) == STORED["variants"][name]


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_under_another_jax_it_resumes_unchecked(name, tmp_path, other_texts):
    history, _ = resume({name: RIGHT[name]}, tmp_path, "another")
    assert f"the {'policy' if name == 'policy' else 'edits'} of {name!r}" in history["unchecked"]


@pytest.mark.parametrize("is_another", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WRONG)
def test_one_that_may_have_been_wrong_is_refused_with_the_reason(name, is_another, tmp_path, request):
    if is_another:
        request.getfixturevalue("other_texts")
    with pytest.raises(K3Error, match=r"ran them wrongly|other layers|knew a rounding function too little"):
        resume({name: WRONG[name]}, tmp_path, "another" if is_another else jax.__version__)


@pytest.mark.slow
def test_under_another_jax_arms_that_shared_a_policy_must_still_share_one(tmp_path, other_texts):
    with pytest.raises(K3Error, match="'by layer' is left out or changed"):
        resume({"ready": RIGHT["ready"], "by layer": [*RIGHT["by layer"], damping(0.5)]}, tmp_path, "another")


def halving_by(name):
    """Every version of JAX writes the name of an inner `jit` into the program."""

    def halve(weights):
        return weights / 2

    halve.__name__ = halve.__qualname__ = name

    def policy(config, scores):
        chosen, weights = TopK()(config, scores)
        return chosen, jax.jit(halve)(weights)

    return policy


def test_two_names_for_one_program_each_keep_their_released_digest(tmp_path):
    runtime = quiet(kernels="jax", device="cpu").runtime
    first, second = halving_by("halve"), halving_by("another")
    arms = {arm.name: arm for arm in make_arms({"first": [first], "second": [second]}, runtime.spec, runtime)}
    described = [arm.describe(runtime.config) for arm in arms.values()]
    released = [digests.of_policy(runtime.config, arm.spec.policy) for arm in arms.values()]
    stored = [arm | {"policy_sha256": digest} for arm, digest in zip(described, released, strict=True)]
    (tmp_path / "settings.json").write_text(json.dumps({"version": 1, "jax": "same", "arms": stored}))
    upgraded = Store(tmp_path).require_same({"jax": "same", "arms": described}, Given(runtime.config, arms))
    assert released[0] != released[1] and upgraded["arms"] == described


@under_its_jax
def test_a_released_study_outlives_a_change_of_our_router(tmp_path, monkeypatch):
    weigh = router.weigh
    for module in router, policies:
        monkeypatch.setattr(module, "weigh", lambda *arguments: 1.0 * weigh(*arguments))
    history, _ = resume({name: RIGHT[name] for name in ("terms", "policy")}, tmp_path)
    assert history["unchecked"] == ["the policy of 'policy'"]


@pytest.fixture
def install(tmp_path, hub, monkeypatch):
    monkeypatch.chdir(unpack("functions.tar.xz", tmp_path / "stored"))
    refill(unpack("formats-v1.tar.xz", tmp_path / "stored", only="install/") / "install")
    download("install", stream=True, progress=False)
    return tmp_path / "stored/install"


def jax_of(sample):
    return sample.rpartition("jax")[2]


def can_be_checked(sample):
    return sample == PRESENT or jax_of(sample) == jax.__version__


@pytest.mark.slow
@pytest.mark.parametrize("sample", [*RELEASED, PRESENT])
def test_an_ablation(install, sample):
    out = install.parent / sample / "ablate"
    settings, parts = (out / "settings.json").read_bytes(), stamps(out.glob("progress/*.parquet"))
    changes = [{"policy": 0.91}, {"edit": 0.51}, {"others": {"ready": Edit.add("mlp_out@3", -VECTOR)}}]
    for change in changes if can_be_checked(sample) else ():
        with pytest.raises(K3Error, match=r"differs in: arms.*(policy has|edits have) changed"):
            run_ablation(install, out, **change)
        assert (out / "settings.json").read_bytes() == settings

    for _ in range(2):  # the second time from its new settings
        result = run_ablation(install, out, others={"again": damping(0.9)})
        assert parts and stamps(parts) == parts
        by_name = {arm["name"]: arm for arm in result.summary["arms"]}
        close(by_name["again"]["kl_mean"], by_name["policy"]["kl_mean"], 1e-4)
        redrawn = write_report(out, out="paper").out
        pages = [(folder / "report.html").read_text() for folder in (out, redrawn)]
        for text in result.summary.get("note", ""), result.text, *pages:
            mention = f"jax {jax_of(sample)} and then jax {jax.__version__}"
            assert (mention in text) == (jax_of(sample) != jax.__version__)
            assert ("stored nothing by which to know" in text) == ("unchecked" in result.summary)
    unchecked = {"the policy of 'policy'", "the edits of 'edit'", "the edits of 'ready'"}
    assert set(result.summary.get("unchecked", [])) <= (set() if can_be_checked(sample) else unchecked)
    with pytest.raises(K3Error, match="policy has changed"):
        run_ablation(install, out, policy=0.91, others={"again": damping(0.9)})


@pytest.mark.slow
@pytest.mark.parametrize("sample", [*RELEASED, PRESENT])
def test_a_capture(install, sample):
    out = install.parent / sample / "capture"
    shards = stamps(out.glob("shard-*"))
    if can_be_checked(sample):
        with pytest.raises(K3Error, match="differs in: reductions"):
            run_capture(install, out, scale=0.51)
    summary = run_capture(install, out).summary
    assert shards and stamps(shards) == shards
    if can_be_checked(sample):
        assert "unchecked" not in summary
    elif jax_of(sample) == "0.5.0":  # later versions may give one program the same text
        assert summary["unchecked"] == ["the reductions"]


def cached_tokens(model):
    return model.generate([*PROMPT, 7], max_tokens=1, reuse=True).stats.cached_tokens


@pytest.mark.slow
@pytest.mark.parametrize("sample", [*RELEASED, PRESENT])
def test_saved_state_of_a_built_in_policy(install, sample):
    with pytest.raises(K3Error, match="another variant"):
        with_terms(install, "share=0.7,mask=3:2").load_state(f"{sample}/state-terms")
    model = with_terms(install)
    assert model.load_state(f"{sample}/state-terms") == MESSAGES
    assert cached_tokens(model) == len(PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [*RELEASED, PRESENT])
def test_saved_state_of_functions(install, sample, caplog):
    """A release did not record its JAX, so a digest that differs may be of the same function."""
    for change in {"policy": 0.91}, {"edit": 0.51}:
        other = with_functions(install, **change)
        if sample == PRESENT:
            with pytest.raises(K3Error, match="another variant"):
                other.load_state(f"{sample}/state")
        else:
            assert other.load_state(f"{sample}/state") == MESSAGES
            assert cached_tokens(other) == 0
    if sample != PRESENT:  # as with an edit that the release may have run wrongly
        undigested = with_functions(install)
        with mock.patch.object(digests, "of_edits", lambda _: None):
            assert undigested.load_state(f"{sample}/state") == MESSAGES
        assert cached_tokens(undigested) == 0
    caplog.clear()
    model = with_functions(install)
    assert model.load_state(f"{sample}/state") == MESSAGES
    is_dropped = "its tokens are computed again" in caplog.text
    assert cached_tokens(model) == (0 if is_dropped else len(PROMPT))
    assert not (is_dropped and can_be_checked(sample))
    assert ("saved under jax 0.5.0" in caplog.text) == (sample == PRESENT and jax.__version__ != "0.5.0")
    save_state(model, f"{sample}/state")
    with pytest.raises(K3Error, match="its edits or its policy have other code or values"):
        with_functions(install, edit=0.51).load_state(f"{sample}/state")


@pytest.mark.slow
def test_a_report_pairs_a_released_study_with_a_later_one_and_writes_in_neither(install):
    folders = [install.parent / sample / "ablate" for sample in (RELEASED[0], PRESENT)]
    before = stamps(path for folder in folders for path in [folder, *folder.rglob("*")])
    result = write_report(folders, out="paper")
    assert "not paired" not in (result.out / "report.html").read_text()
    assert stamps(before) == before
