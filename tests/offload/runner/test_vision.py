import base64
import json
import math
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command import kimi
from decoding import answered
from PIL import Image
from safetensors.numpy import load_file
from tiny import DATA, K3, add_tokenizer, close, expected, quiet, squeezed

from kimi_k3 import K3Error, vision
from kimi_k3.experiments import ablate
from kimi_k3.experiments.corpus.reading import read_corpus
from kimi_k3.offload.generation.conversation import Conversation, check
from kimi_k3.offload.generation.prompts import make_prompt, open_image

IMAGE, IDS, LOGITS = K3 / "image.png", expected()["image.input_ids"].tolist(), expected()["image.logits"]
URL = "data:image/png;base64," + base64.b64encode(IMAGE.read_bytes()).decode()


def shown(model, source=IMAGE):
    return make_prompt(model.runtime.checkpoint, IDS, [open_image(source)])


@pytest.mark.parametrize("options", [{}, {"kernels": "jax"}, {"gpu": "nvidia"}], ids=["tuned", "jax", "gpu"])
def test_the_oracle(options):
    model = squeezed(0, **options)
    [vectors] = model.runtime.runner.encode_images(list(shown(model).images)).values()
    close(vectors, expected()["image.projector_output"], 2e-5)
    close(model.logits(IDS, images=[IMAGE]).logits, LOGITS, 1e-3)


def test_the_commands(tmp_path):
    flags = "--model", K3, "--ids", str(IDS), "--image", IMAGE, "--backbone", "original"
    assert kimi("logits", *flags, "--out", tmp_path / "out").status == 0
    close(load_file(tmp_path / "out")["logits"], LOGITS, 1e-3)
    assert json.loads(kimi("generate", *flags, "--max_tokens", 1, "--json").out)["token_ids"] == [LOGITS[-1].argmax()]


def test_kept_state_tells_images_apart_and_spares_the_tower(tmp_path):
    model = quiet()
    Image.open(IMAGE).rotate(180).save(other := tmp_path / "other.png")
    first = answered(model, shown(model), 2, reuse=True)
    second = answered(model, shown(model, other), 2, reuse=True)
    assert second.cached_tokens == 0 and second.scores != first.scores
    assert model.generate([*IDS, 5], images=URL, max_tokens=1, reuse=True).stats.backbone_bytes == 0


def test_a_image_across_chunks_and_passes(tmp_path):
    Image.open(IMAGE).resize((300, 400)).save(large := tmp_path / "large.jpg")
    logits = quiet().logits(IDS, images=large).logits
    assert len(logits) == 9 + 11 * 15
    assert answered(squeezed(0), shown(quiet(), large), 1).token_ids == [logits[-1].argmax()]


def test_images_in_text_and_in_a_chat(folder):
    model = quiet(add_tokenizer(folder)).runtime.checkpoint
    begin, content, end, pad = (model.tokenizer.control[f"<|media_{n}|>"] for n in ("begin", "content", "end", "pad"))
    image, typed = [begin, *b"image 75x50", content, *[pad] * 6, end], "<|kimi_image_placeholder|>"
    assert make_prompt(model, "a", [open_image(IMAGE)]).ids.tolist() == [*image, *b"a"]
    assert make_prompt(model, f"a{typed}b", [open_image(IMAGE)]).ids.tolist() == [*b"a", *image, *b"b"]
    parts = [{"type": "text", "text": typed}, {"type": "image_url", "image_url": {"url": URL}}]
    prompt = check(Conversation, {"messages": [{"role": "user", "content": parts}]}).prompt(model)
    [placed] = prompt.images
    assert prompt.ids[placed.start - 13 : placed.stop + 1].tolist() == image
    assert typed in model.tokenizer.decode(prompt.ids)
    assert prompt.ids[np.array(prompt.landmarks) - 1].tolist() == [282, 282]


@pytest.mark.parametrize(
    ("model", "prompt", "image", "message"),
    [
        (DATA / "linear-tiny", [1], IMAGE, "no vision tower"),
        (K3, [1], IMAGE, "one token 285"),
        (K3, IDS, "missing.png", "could not be read"),
        (K3, IDS, "https://example.invalid/a.png", "Nothing is fetched"),
        (K3, IDS, "data:image/png;base64,A", "base64"),
    ],
)
def test_refusals(model, prompt, image, message):
    with pytest.raises(K3Error, match=message):
        quiet(model).logits(prompt, images=[image])


def test_images_in_a_corpus(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    shutil.copy(IMAGE, corpus / "shown.PNG")
    Image.open(IMAGE).rotate(180).save(corpus / "alone.webp")
    (corpus / "a.jsonl").write_text(json.dumps({"ids": IDS, "image": "shown.PNG"}))
    pq.write_table(
        pa.Table.from_pylist([{"ids": IDS, "images": [{"bytes": IMAGE.read_bytes()}]}]), corpus / "b.parquet"
    )
    assert [len(document.ids) for document in read_corpus(corpus, quiet().runtime.checkpoint, 512, None)] == [15, 15, 6]
    [whole] = read_corpus(corpus / "alone.webp", quiet().runtime.checkpoint, 4, None)
    assert [placed[2:] for placed in whole.images] == [(0, 6)]

    ablate(K3, corpus, out=tmp_path / "out", top_k=[4], generate=1, progress=False)
    rows = pq.read_table(tmp_path / "out/positions.parquet", filters=[("document", "=", 1)])
    assert rows["top1"].to_pylist()[:15] == LOGITS.argmax(axis=1).tolist()
    tokens = rows["token"].to_pylist()[:15]
    assert [nll is None for nll in rows["nll"].to_pylist()[:14]] == [token == 285 for token in tokens[1:]]


def test_the_projectors_gelu_is_the_exact_one_to_float32():
    x = np.linspace(-12, 12, 4001, dtype=np.float32)
    exact = [0.5 * value * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    np.testing.assert_allclose(vision.gelu(x), exact, rtol=2e-7, atol=5e-7)
