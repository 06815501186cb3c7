"""The first layers give what the whole model gives there, and what needs more is refused."""

import io
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from command import kimi
from PIL import Image
from safetensors.numpy import load_file
from tiny import K3, edit_tensor, ids, nvidia, quiet, shard, squeezed

from kimi_k3 import Edit, K3Error, experiments
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.sweep import resuming
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.offload import installed_layers
from kimi_k3.offload.api.service import Service
from kimi_k3.offload.checkpoint.identity import origin_of, require_made_for
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.policies import MaskModel
from kimi_k3.site_table import site_table

LAYERS = 4
CORPUS = [{"input_ids": ids(prompt).tolist()} for prompt in ("prompt37", "prompt150")]


def keep_first(folder, layers=LAYERS):
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard(folder, layer).name for layer in range(layers)}
    needed.add(weight_map["language_model.model.embed_tokens.weight"])
    for name in set(weight_map.values()) - needed:
        (folder / name).unlink()
    return folder


@pytest.fixture
def partial(folder):
    return keep_first(folder)


def assert_as_in_whole(first, whole, layers):
    assert first.captured.keys() == {key for key in whole.captured if int(key.partition("@")[2] or 0) < layers}
    for key, values in first.captured.items():
        np.testing.assert_array_equal(values, whole.captured[key], strict=True, err_msg=key)
    assert first.moe_layers == tuple(range(1, layers))
    np.testing.assert_array_equal(first.expert_ids, whole.expert_ids[: layers - 1], strict=True)
    np.testing.assert_array_equal(first.expert_weights, whole.expert_weights[: layers - 1], strict=True)


def test_every_site_and_the_routes_have_the_whole_models_bits_and_shapes(partial):
    model = quiet(partial, layers=LAYERS)
    table = site_table(model.config)
    sites = [name for name, site in table.items() if site.layers and name not in ("lens", "final")]
    whole = quiet().logits(ids("prompt150"), capture=sites)
    first = model.activations(ids("prompt150"), capture=sites)
    assert_as_in_whole(first, whole, LAYERS)
    assert first.captured["attn_mix@0"].shape[1] > model.config.shortened(LAYERS).bank_size + 1
    assert_as_in_whole(quiet().activations(ids("prompt150"), capture=sites), whole, model.config.layers)


@pytest.mark.parametrize(("layers", "gpu"), [(1, None), (2, nvidia()), (9, None)])
def test_with_nothing_resident_and_in_a_batch(layers, gpu):
    prompts = [ids("prompt150"), ids("prompt5")]
    wholes = quiet(gpu=gpu).logits_batch(prompts, capture="block_sum")
    firsts = squeezed(0, layers=layers, gpu=gpu).activations_batch(prompts, capture="block_sum")
    for first, whole in zip(firsts, wholes, strict=True):
        assert_as_in_whole(first, whole, layers)


def test_policies_and_edits_may_reach_into_later_layers(partial):
    edits = [Edit.add("mlp_out@2-7", np.float32(0.5))]
    options = {"policy": "k=3,k@2-6=2,mask=1:0+7:1", "edits": edits, "capture": "block_sum"}
    first = quiet(partial, layers=LAYERS).activations(ids(), **options)
    assert_as_in_whole(first, quiet().logits(ids(), **options), LAYERS)


def test_the_int8_copy_is_the_whole_models(home):
    first = quiet(layers=2, backbone="int8").activations(ids(), capture="block_sum")
    built = {path: path.stat().st_mtime_ns for path in home.rglob("*.safetensors")}
    assert sorted(path.name[:9] for path in built) == ["layer-000", "layer-001"]
    assert_as_in_whole(first, quiet(backbone="int8").logits(ids(), capture="block_sum"), 2)
    assert built == {path: path.stat().st_mtime_ns for path in built}


def test_what_needs_more_is_refused_before_any_work(partial, home, tmp_path):
    model = quiet(partial, layers=LAYERS, backbone="int8")
    for needed, call in [
        ("the head", lambda: model.logits(ids())),
        ("the head", lambda: model.generate(ids())),
        ("the head", lambda: model.chat([{"role": "user", "content": "Hello"}])),
        ("the head", lambda: model.gradients(ids(), metric=lambda logits: logits[0, 0], wrt="embedding")),
        ("the head", lambda: model.unembed(np.zeros(model.config.width))),
        ("the head", lambda: model.save_state(tmp_path / "state")),
        ("the head", lambda: model.load_state(tmp_path / "state")),
        ("the head", lambda: Service(model)),
        ("the head", lambda: quiet(partial, layers=LAYERS, draft="ngram")),
        ("the head", lambda: model.activations(ids(), capture="lens@0")),
        ("the head", lambda: quiet(layers=9).activations(ids(), capture="final")),
        ("layer 4", lambda: model.activations(ids(), capture="mlp_out@2-4")),
        ("layer 1", lambda: quiet(layers=1).activations(ids(), capture="expert_ids")),
        ("layer 5", lambda: model.activations(ids(), edits=Edit.zero("mlp_out@5-6"))),
        ("layer 5", lambda: quiet(layers=LAYERS, edits=Edit.zero("mlp_out@5"))),
    ]:
        with pytest.raises(K3Error, match=f"{needed}, and the model is open only as far as the first.*Leave out"):
            call()
    assert not list(home.rglob("*.safetensors"))


def test_a_partial_folder_says_what_it_has(partial):
    assert (installed_layers(partial), installed_layers(K3)) == (LAYERS, None)
    for layers in (None, LAYERS + 1):
        with pytest.raises(K3Error, match=r"missing the shard.*It has the first 4 layers.*layers=4"):
            quiet(partial, layers=layers)
    for layers in (0, -1, 10):
        with pytest.raises(K3Error, match="layers must be from 1 to 9"):
            quiet(partial, layers=layers)
    run = kimi("ablate", "--model", partial, "--out", partial.parent / "out")
    assert run.status == 2 and "--layers 4" in run.err and not (partial.parent / "out").exists()
    shard(partial, 2).unlink()
    assert installed_layers(partial) == 2


def test_a_mask_is_checked_against_the_layers_that_it_was_made_from(folder, caplog):
    def mask_from(checkpoint):
        return [MaskModel("mask.json", config.moe_layers, config.moe.experts, origin_of(checkpoint.index))]

    config = open_checkpoint(K3).config
    of_first = mask_from(open_checkpoint(K3, 2))
    edit_tensor(folder, 3, "input_layernorm.weight", np.negative)
    for layers in (2, 3, None):
        require_made_for(open_checkpoint(folder, layers), of_first)
    assert not caplog.text
    require_made_for(open_checkpoint(folder, 2), mask_from(open_checkpoint(K3)))
    assert "cannot be checked" in caplog.text
    edit_tensor(folder, 1, "input_layernorm.weight", np.negative)
    for layers in (2, None):
        with pytest.raises(K3Error, match="other weights"):
            require_made_for(open_checkpoint(folder, layers), of_first)


def captured(model, out, **options):
    result = experiments.capture(model, CORPUS, out=out, progress=False, **options)
    return {key: values.tobytes() for key, values in load_file(out / result.summary["shards"][0]).items()}


def test_the_capture_study(partial, tmp_path):
    sites = "attn_mix@0-3,expert_ids@1-3"
    whole = captured(K3, tmp_path / "whole", sites=sites)
    assert captured(partial, tmp_path / "first", sites="attn_mix,expert_ids", layers=LAYERS) == whole
    assert captured(partial, tmp_path / "enough", sites=sites) == whole
    with pytest.raises(K3Error, match="--layers 4"):
        captured(partial, tmp_path / "all", sites="attn_mix")
    with pytest.raises(K3Error, match=r"differs in: .*layers"):
        captured(K3, tmp_path / "whole", sites=sites, layers=LAYERS)
    for path in K3.glob("model-*"):  # the rest arrives
        if not (partial / path.name).exists():
            shutil.copy(path, partial)
    assert captured(partial, tmp_path / "first", sites="attn_mix,expert_ids", layers=LAYERS) == whole


def test_a_plan_for_the_first_layers_needs_no_weights(folder):
    def disk_bytes(model, **options):
        planned = experiments.capture(model, CORPUS, plan=True, progress=False, **options)
        return planned.summary["plan"]["disk_bytes"]

    expected = disk_bytes(K3, sites="mlp_out@0-3")
    assert disk_bytes(keep_first(folder, 0), sites="mlp_out", layers=LAYERS) == expected


def test_a_study_of_logits_is_refused(tmp_path):
    study = Study("ablate", K3, tmp_path / "out", False, {}, layers=2)
    study.read(CORPUS, Options())
    refusal = pytest.raises(K3Error, match="This study needs every layer and the head")
    with study.open(), refusal, study.sweep([Arm("plain", study.runtime.spec)], [Collector()]):
        pass
    assert not (tmp_path / "out").exists()


def test_a_capture_resumes_after_its_last_layer(partial, tmp_path, monkeypatch):
    """The save after the last open layer is for a layer that is not there."""
    expected = captured(K3, tmp_path / "whole", sites="block_sum@0-3")
    with monkeypatch.context() as patch:
        patch.setattr(resuming, "SAVE_SECONDS", 0)
        patch.setattr(resuming.ResumableRun, "_finish_wave", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            captured(partial, tmp_path / "first", sites="block_sum", layers=LAYERS)
    assert captured(partial, tmp_path / "first", sites="block_sum", layers=LAYERS) == expected


def test_images_need_the_towers_shards(partial):
    image = io.BytesIO()
    Image.new("RGB", (28, 28), "teal").save(image, "PNG")
    prompt = [5, open_checkpoint(K3).vision.placeholder, 6]
    options = {"images": [image.getvalue()], "capture": "block_sum"}
    assert_as_in_whole(quiet(layers=2).activations(prompt, **options), quiet().logits(prompt, **options), 2)
    with pytest.raises(K3Error, match="An image needs the vision tower"):
        quiet(partial, layers=2).activations(prompt, **options)
