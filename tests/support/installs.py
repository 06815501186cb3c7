import functools

from hub import ID
from tiny import K3, LAYER, ids, quiet

from kimi_k3.offload import download
from kimi_k3.offload.checkpoint.places import find_folders
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.opening import open_checkpoint

SHARDS = sorted(path.name for path in K3.glob("model-*"))
SHARD_BYTES = sum((K3 / name).stat().st_size for name in SHARDS)
EXPERT_BYTES, EXPERTS = 3 * 64 * 32 * 17 // 32, 8 * 32


def install(**options):
    return download(ID, progress=False, **options)


def streaming(hub, **options):
    install(stream=True, **options)
    hub.requests.clear()
    return Install.find(find_folders(ID)[0])


@functools.cache
def local(prompt="prompt5"):
    return quiet().logits(ids(prompt))


def routed(prompt="prompt5"):
    return {(layer, int(e)) for layer, chosen in enumerate(local(prompt).expert_ids, 1) for e in chosen.flat}


def assert_same_bits(model=ID, prompt="prompt5"):
    assert quiet(model).logits(ids(prompt)).logits.tobytes() == local(prompt).logits.tobytes()


def assert_release(folder=None):
    folder = folder or find_folders(ID)[0]
    for name in [*SHARDS, "config.json", "model.safetensors.index.json"]:
        assert (folder / name).read_bytes() == (K3 / name).read_bytes(), name
    assert not list(folder.rglob("*.partial"))


def zero(model, name):
    """Overwrite the start of a tensor, wherever it lies."""
    tensor = open_checkpoint(model).tensors[f"{LAYER}.{name}"]
    with tensor.file.path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(bytes(16))
