import jax
import jax.numpy as jnp
import pytest
from decoding import forced, forced_logits
from tiny import add_tokenizer, edit_json, expected, ids, quiet

from kimi_k3 import K3Error, sample

GREEDY = expected()["prompt5.greedy_ids"].tolist()


def test_a_draw_depends_on_the_seed_and_the_position_and_not_on_the_batch():
    model, options = quiet(), {"max_tokens": 12, "temperature": 3.0, "top_p": 0.8, "ignore_eos": True}
    first, second = model.generate_batch([ids(), [1, 2]], seed=3, **options)
    for prompt, result in (ids(), first), ([1, 2], second):
        model.runtime.run([request := forced(model, prompt, result.token_ids)])
        keys = [jax.random.fold_in(jax.random.key(3), len(prompt) + n) for n in range(12)]
        drawn = jax.jit(jax.vmap(sample, (0, 0, None, None)))(forced_logits(request), jnp.stack(keys), 3.0, 0.8)
        assert result.token_ids == drawn.tolist() != forced_logits(request).argmax(axis=1).tolist()


def test_a_sequence_leaves_the_batch_at_its_stop_token(folder):
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{GREEDY[2]}]}}')
    model, streamed = quiet(folder), []
    stopped, other = model.generate_batch(
        [ids("prompt5"), ids()], max_tokens=5, on_text=lambda n, _: streamed.append(n)
    )
    assert (stopped.token_ids, stopped.finish_reason, stopped.text) == (GREEDY[:3], "stop", None)
    assert (other.token_ids, other.finish_reason) == (expected()["prompt37.greedy_ids"][:5].tolist(), "length")
    assert streamed == [0, 1, 0, 1, 0, 1, 1, 1]
    decoded_rows = other.stats.embedding_bytes // (56 * 2) - len({*ids("prompt5"), *ids()})
    assert (other.stats.passes, decoded_rows) == (5, 2 + 4)


def test_an_ordinary_token_is_no_stop_token_whatever_the_config_says(folder):
    ordinary = next(token for token in GREEDY if token < 256)
    edit_json(add_tokenizer(folder) / "config.json", lambda raw: raw.update(eos_token_id=ordinary))
    assert quiet(folder).runtime.checkpoint.stop_ids == {281, 282}


def test_streamed_text_is_the_text(folder):
    model, pieces = quiet(add_tokenizer(folder)), []
    result = model.generate("hello", max_tokens=30, ignore_eos=True, on_text=pieces.append)
    assert "".join(pieces) == result.text == model.tokenizer.decode(result.token_ids)
    assert result.token_ids == model.generate([256, 257, 111], max_tokens=30, ignore_eos=True).token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ("text", {}, "no tokenizer"),
        ([288], {}, "288 is out of range"),
        ([-1], {}, "-1 is out of range"),
        ([1.5], {}, "integer token ids"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"max_tokens": 2**21}, "limit is 1,048,576"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"top_k": 33}, "from 1 to 32"),
        ([1], {"numerics": "fast"}, "exact or approx"),
    ],
)
def test_bad_input_is_refused_before_the_int8_copy_is_built(home, prompt, options, message):
    with pytest.raises(K3Error, match=message):
        quiet(backbone="int8").generate(prompt, **options)
    assert not list(home.glob("int8*"))
