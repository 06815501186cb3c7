import pytest
from tiny import add_tokenizer, edit_json, expected, ids, quiet

from kimi_k3 import K3Error

GREEDY = expected()["prompt5.greedy_ids"].tolist()


def test_sampling_follows_the_seed_and_not_the_batch():
    model, options = quiet(), {"max_tokens": 12, "temperature": 1.5, "top_p": 0.95, "ignore_eos": True}
    alone = model.generate([1, 2], seed=3, **options).token_ids
    assert model.generate_batch([ids(), [1, 2]], seed=3, **options)[1].token_ids == alone
    assert model.generate([1, 2], seed=4, **options).token_ids != alone


def test_a_sequence_leaves_the_batch_at_its_stop_token(folder):
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{GREEDY[2]}]}}')
    stopped, other = quiet(folder).generate_batch([ids("prompt5"), ids()], max_tokens=5)
    assert (stopped.token_ids, stopped.finish_reason, stopped.text) == (GREEDY[:3], "stop", None)
    assert (other.token_ids, other.finish_reason) == (expected()["prompt37.greedy_ids"][:5].tolist(), "length")


def test_an_ordinary_token_is_no_stop_token_whatever_the_config_says(folder):
    ordinary = next(token for token in GREEDY if token < 256)
    edit_json(add_tokenizer(folder) / "config.json", lambda raw: raw.update(eos_token_id=ordinary))
    assert quiet(folder).checkpoint.stop_ids == {281, 282}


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
