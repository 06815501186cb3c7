import json

from tiny import DATA

from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.text import chat

MODEL, CORPORA = open_checkpoint("k3-nano"), DATA / "corpora"
ENDING = "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"


def read(corpus, seq_len=512, max_tokens=None, **options):
    return Reading(corpus, MODEL, Options(seq_len=seq_len, max_tokens=max_tokens, **options)).documents()


def texts(corpus, **options):
    return [MODEL.tokenizer.decode(document.ids) for document in read(corpus, **options)]


def scored(corpus, **options):
    return [MODEL.tokenizer.decode(d.targets[d.targets >= 0]) for d in read(corpus, **options)]


def tokens(corpus, **options):
    """Each document's ids, and those that are scored."""
    return [(document.ids.tolist(), document.targets.tolist()) for document in read(corpus, **options)]


def rendered(messages, **form):
    return chat.encode(MODEL.tokenizer, chat.render(messages, add_generation_prompt=False, **form))


def turns(*contents):
    return [{"role": ["user", "assistant"][n % 2], "content": content} for n, content in enumerate(contents)]


def save_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
