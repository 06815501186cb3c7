import json
import random
from dataclasses import replace

import jax
import numpy as np
import pytest
from tiny import all_tensors, close, quiet

from kimi_k3 import Config, K3Error, forward
from kimi_k3.experiments.nano.conversations import conversation
from kimi_k3.experiments.nano.corpus import build_corpus
from kimi_k3.experiments.nano.recipe import Recipe
from kimi_k3.experiments.nano.train import TOKENS_FILE, train
from kimi_k3.experiments.nano.vocabulary import write_tokenizer
from kimi_k3.experiments.nano.weights import as_weights, export, initialize
from kimi_k3.offload import load_tokenizer
from kimi_k3.offload.checkpoint.shards import save_arrays
from kimi_k3.text import chat

SHORT = Recipe(layers=2, width=32, block_size=1, experts=8, top_k=2, steps=30, batch=4, length=32, learning_rate=1e-2)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("corpus"), random.Random(0)
    conversations = [conversation(rng, ["apple", "pear"]) for _ in range(40)]
    write_tokenizer([text for segments in conversations for text, special in segments if not special], 320, folder)
    tokenizer = load_tokenizer(folder)
    tokens = [t for segments in conversations for t in (*chat.encode(tokenizer, segments), tokenizer.control["[EOS]"])]
    save_arrays(folder / TOKENS_FILE, {"tokens": np.array(tokens, np.uint16)}, {})
    return folder


@pytest.mark.slow
def test_the_loss_falls_and_an_interrupted_run_resumes_to_the_same_weights(corpus, tmp_path):
    losses, resumed = {}, {}
    whole = train(corpus, tmp_path / "whole", SHORT, save_every=10, report=losses.__setitem__)
    assert losses[30] < losses[20] < losses[10] - 0.5

    def interrupt(step, loss):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(corpus, tmp_path / "cut", SHORT, save_every=10, report=interrupt)
    cut = train(corpus, tmp_path / "cut", SHORT, save_every=10, report=resumed.__setitem__)
    assert resumed == {20: losses[20], 30: losses[30]}
    assert {p.name: p.read_bytes() for p in cut.iterdir()} == {p.name: p.read_bytes() for p in whole.iterdir()}
    assert any(array.any() for name, array in all_tensors(whole).items() if name.endswith("correction_bias"))

    with pytest.raises(K3Error, match="another recipe"):
        train(corpus, tmp_path / "cut", replace(SHORT, seed=1))


@pytest.mark.slow
def test_the_exported_files_are_the_model_that_was_trained(corpus, tmp_path):
    raw = SHORT.config(load_tokenizer(corpus))
    config, ids = Config.from_dict(json.loads(json.dumps(raw))), np.arange(20, 60)
    parameters = {name: values.astype("bfloat16").astype("float32") for name, values in initialize(config, 0).items()}
    export(raw, parameters, tmp_path)
    trained = jax.jit(lambda parameters: forward(config, as_weights(config, parameters), ids).logits)(parameters)
    close(quiet(tmp_path).logits(ids).logits, trained, 1e-4)


@pytest.mark.parametrize("name", ["k3-nano/config.json", "tiktoken.model", "manifest.json", "run.json"])
def test_neither_a_corpus_nor_a_run_is_written_over_a_users_files(corpus, tmp_path, monkeypatch, name):
    monkeypatch.setattr("kimi_k3.experiments.nano.corpus.unpack", None)
    monkeypatch.setattr("kimi_k3.experiments.nano.train.initialize", None)
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(K3Error, match="is not empty"):
        train(corpus, tmp_path / "out", SHORT)
    with pytest.raises(K3Error, match="is not empty"):
        build_corpus(tmp_path / "out", tmp_path / "downloads")
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [mine]
