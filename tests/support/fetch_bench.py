"""How well streaming uses its connections, against a hub on loopback. A benchmark: `python -P THIS_FILE`."""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
from hub import ID, Hub

LATENCY_SECONDS, CONNECTION_RATE = 0.05, 15e6  # of each request; bytes a second on each connection


def write_model(folder):
    """Seven of k3-tiny's layers, with 32 synthetic experts of K3's size in each of six."""
    from tiny import K3

    from kimi_k3 import Config
    from kimi_k3.experiments.bench.synthetic import Pool
    from kimi_k3.offload.checkpoint.shards import Shard

    raw = json.loads((K3 / "config.json").read_text())
    text = raw["text_config"]
    text |= {"num_hidden_layers": 7, "num_experts": 32, "num_experts_per_token": 16}
    text |= {"routed_expert_hidden_size": 3584, "moe_intermediate_size": 3072}
    text["linear_attn_config"] |= {"kda_layers": [1, 2, 3, 5, 6, 7], "full_attn_layers": [4]}
    (folder / "config.json").write_text(json.dumps(raw))
    pool = Pool(Config.from_dict(raw), "original")
    with pool.filled(folder):
        forms = {name: (tensor.dtype, tensor.shape) for name, tensor in pool.source.items()}
        Shard(folder / "model.safetensors", forms, {}).write(tensor.read() for tensor in pool.source.values())


def main(hub, scratch):
    from kimi_k3.offload import download, load

    write_model(scratch)
    hub.serve(scratch)
    load(scratch, progress=False).generate(list(range(4)), max_tokens=1)  # compiles
    for connections in (4, 8, 16):
        for task, prompt in ("one token", [1]), ("a prompt", list(range(12))):
            hub.latency, hub.rate = 0, None
            download(ID, dir=scratch / "install", stream=True, connections=connections, progress=False)
            model, hub.latency, hub.rate = load(ID, progress=False), LATENCY_SECONDS, CONNECTION_RATE
            hub.requests.clear()
            start = time.perf_counter()
            model.generate(prompt, max_tokens=1)
            rate, size = hub.range_bytes() / (time.perf_counter() - start), hub.range_bytes() / len(hub.seen("range"))
            allowed = connections * size / (LATENCY_SECONDS + size / CONNECTION_RATE)
            print(
                f"{connections} connections, {task}: {len(hub.seen('range'))} experts at {rate / 1e6:.0f} MB/s, "
                f"{rate / allowed:.2f} of the {allowed / 1e6:.0f} allowed"
            )
            shutil.rmtree(scratch / "install")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        hub = Hub()
        os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": hub.home.name, "KIMI_K3_HOME": hub.home.name}
        main(hub, Path(scratch))
