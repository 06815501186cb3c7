import base64
import io
import json

import numpy as np
import pytest
from command import kimi
from studies import corpus, undrawn
from tiny import DATA, K3, expected, ids

from kimi_k3 import K3Error
from kimi_k3.experiments import routing
from kimi_k3.experiments.bench import synthetic
from kimi_k3.experiments.routes import routed_experts, traces
from kimi_k3.experiments.routes.routed_experts import RoutedModel
from kimi_k3.experiments.routes.traces import open_trace
from kimi_k3.offload.installer.opening import open_checkpoint

FILES = DATA / "outside/routed_experts"
ROUTES = np.load(FILES / "vllm.npy")


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def text(contents):
    return base64.b64encode(contents).decode()


def changed(place, value):
    routes = ROUTES.copy()
    routes[place] = value
    return routes


def opened(tmp_path, contents, *model):
    (path := tmp_path / "routes").write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return open_trace(path, *model)


def column(trace, name, layer=1):
    return np.concatenate([getattr(batch, name) for batch in trace.batches(layer)]).tolist()


VLLM, SGLANG = text(npy(ROUTES.astype(np.uint8))), text((FILES / "sglang.bin").read_bytes())
ONE_REQUEST = {
    "npy": (FILES / "vllm.npy").read_bytes(),
    "bare": (FILES / "sglang.bin").read_bytes(),
    "uint16": npy(ROUTES.astype(np.uint16)),
    "flat": npy(ROUTES.ravel()),
    "a row for each token": npy(ROUTES.reshape(32, -1)),
    "fortran": npy(np.asfortranarray(ROUTES)),
    "no dense rows": npy(ROUTES[:, 1:]),
    "dense rows of -1": npy(changed(np.s_[:, 0], -1)),
    "base64 of npy": VLLM + "\r\n",
    "base64 of bytes": SGLANG.encode("utf-8-sig"),
    "utf-16": SGLANG.encode("utf-16"),
    "wrapped": base64.encodebytes(ROUTES.tobytes()),
    "quoted": json.dumps(VLLM),
    "vllm's reply": json.dumps({"choices": [{"text": "é", "routed_experts": VLLM}]}, indent=2),
    "sglang's reply": json.dumps({"text": "", "meta_info": {"routed_experts": SGLANG}}),
    "sglang's chat": json.dumps({"choices": [{"index": 0}], "sglext": {"routed_experts": SGLANG}}),
}


@pytest.mark.parametrize("form", ONE_REQUEST)
def test_every_form_gives_the_same_routes(tmp_path, form):
    trace = opened(tmp_path, ONE_REQUEST[form])
    assert (trace.layers, trace.top_k) == (list(range(1, 9)), 16)
    assert [column(trace, "ids", layer) for layer in trace.layers] == ROUTES.swapaxes(0, 1)[1:].tolist()


@pytest.mark.parametrize(
    "contents",
    [
        f"{VLLM}\n{SGLANG}\n",
        json.dumps([{"meta_info": {"routed_experts": SGLANG}}] * 2),
        2 * (json.dumps({"choices": [{"routed_experts": VLLM}]}) + "\n"),
    ],
    ids=["lines", "list", "json lines"],
)
@pytest.mark.parametrize("batch_rows", [20, 100])
def test_each_request_is_a_document(tmp_path, monkeypatch, contents, batch_rows):
    monkeypatch.setattr(traces, "BATCH_ROWS", batch_rows)
    trace = opened(tmp_path, contents)
    assert column(trace, "document") == [0] * 32 + [1] * 32
    assert column(trace, "position") == [*range(32)] * 2
    assert column(trace, "ids") == ROUTES[:, 1].tolist() * 2


@pytest.mark.parametrize("blank", [0, -1])
def test_tokens_without_routes_are_left_out_and_the_others_keep_their_positions(tmp_path, blank):
    trace = opened(tmp_path, changed([0, 5, 31], blank).tobytes())
    assert column(trace, "position") == [1, 2, 3, 4, *range(6, 31)]
    assert trace.described()["without_routes"] == 3


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (npy(ROUTES.swapaxes(0, 1)), r"k3-nano, its shape is \[9, 32, 16\] and not \[tokens, 9, 16\].*--model"),
        (npy(ROUTES.astype(np.float32)), "float32 where ids are integers"),
        (npy(changed((7, 3, 2), 4000)), "token 7 has an id outside 0 to .* in layer 3"),
        (npy(changed((7, 3, 2), -1)), "token 7 has an id outside"),
        (npy(changed((7, 3), 0)), "token 7 has one expert twice in layer 3"),
        (ROUTES.swapaxes(0, 1).tobytes(), "token 4 has experts in layer 0, which is dense"),
        (ROUTES.astype(np.uint16).tobytes(), "has experts in layer 0"),
        (ROUTES.tobytes()[:-64], "ids are not whole tokens of 9 layers by 16"),
        (ROUTES.tobytes()[:-1], "not a list of int32"),
        (bytes(ROUTES.nbytes), "the server recorded nothing"),
        (npy(ROUTES)[:-64], "not a routing trace"),
        (b"", "it is empty"),
        ('{"routed_experts": ', "its JSON is not valid"),
        (SGLANG[:-5], "neither a server's JSON nor base64"),
        (base64.encodebytes(npy(ROUTES) * 2), "goes on after the end"),
        (json.dumps([{"routed_experts": VLLM}, {"choices": [{"routed_experts": None}]}]), "not every reply has"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(tmp_path, contents, cause):
    with pytest.raises(K3Error, match=cause):
        opened(tmp_path, contents)


def test_k3_is_known_by_its_shape_unless_another_model_is_named(tmp_path):
    routes = np.zeros((3, 93, 16), np.int32)
    routes[:, 1:] = np.arange(16)
    for contents in npy(routes), routes.tobytes():
        trace = opened(tmp_path, contents)
        assert (trace.experts, trace.layers) == (synthetic.K3.moe.experts, list(synthetic.K3.moe_layers))
        with pytest.raises(K3Error, match="k3-tiny, "):
            opened(tmp_path, contents, K3)


def test_the_sizes_of_k3_are_those_of_its_config(reference):
    assert RoutedModel.named(reference / "release")._replace(name="Kimi K3") == routed_experts.K3


def test_the_figures_are_those_of_our_own_trace(tmp_path, monkeypatch):
    """The oracle's routes, for a model of which there is only the config."""
    undrawn(monkeypatch)
    ours = routing(K3, corpus(tmp_path, [ids()]), out=tmp_path / "ours", progress=False)
    routes = np.pad(expected()["prompt37.router_ids"], ((1, 0), (0, 0), (0, 0))).swapaxes(0, 1)
    routes.astype("<i4").tofile(tmp_path / "routes")
    (tmp_path / "config.json").write_bytes((K3 / "config.json").read_bytes())
    theirs = routing(tmp_path, trace=tmp_path / "routes", out=tmp_path / "theirs")
    for name in ("overlap", "union"):
        assert theirs.tables[name] == ours.tables[name]
    for name, key in ("experts", "load"), ("cache", "budget_bytes"), ("layers", "gini_chance"):
        assert theirs.tables[name][key] == ours.tables[name][key]


def test_the_report_says_what_the_file_lacks(tmp_path):
    command = "routing", "--trace", FILES / "vllm.npy", "--out", tmp_path
    run = kimi(*command)
    printed = " ".join(run.out.split())
    assert (run.status, "ids alone" in printed, "taken for that of k3-nano" in printed) == (0, True, True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["trace"]["tokens"], summary["trace"]["experts"]) == (
        32,
        open_checkpoint("k3-nano").config.moe.experts,
    )
    unknown = {name for name, figure in summary["figures"].items() if figure["value"] is None}
    assert unknown == {"domain_bits", "token_bits", "lookahead_recall"}
    assert not {"mask.json", "ranks.parquet", "tokens.parquet"} & {path.name for path in tmp_path.iterdir()}
    assert "gives no mask" in kimi(*command, "--mask_by", "reap").err
