import logging
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from command import EXECUTABLE
from hub import ID
from huggingface_hub import constants
from installs import (
    EXPERT_BYTES,
    SHARD_BYTES,
    SHARDS,
    assert_release,
    assert_same_bits,
    install,
    local,
    routed,
    streaming,
)
from studies import corpus
from tiny import K3, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.installer.parts import State
from kimi_k3.offload.installer.survey import survey

# Reads experts at random, and fails if one differs from the release's.
READER = """
import random, sys
from concurrent.futures import ThreadPoolExecutor
from kimi_k3.offload.installer.opening import open_checkpoint

ours, theirs = (open_checkpoint(model).tensors for model in sys.argv[1:3])
names = random.Random(sys.argv[3]).choices([name for name in theirs if ".experts.1" in name], k=int(sys.argv[4]))
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(lambda name: (ours[name].read() == theirs[name].read()).all(), names))
"""


def reader(seed, count):
    return subprocess.Popen([sys.executable, "-P", "-c", READER, ID, K3, str(seed), str(count)])


def present(install):
    return {(part.layer, part.expert) for part in install.ledger.parts("expert >= 0 AND state = ?", State.PRESENT)}


def test_the_same_bits_with_one_request_an_expert_and_one_look_up_a_shard(hub, caplog):
    caplog.set_level(logging.DEBUG)
    installed = streaming(hub, connections=3)
    result = quiet(ID).logits(ids("prompt37"))
    assert result.logits.tobytes() == local("prompt37").logits.tobytes()
    assert present(installed) == routed("prompt37")
    assert [request.stop - request.start for request in hub.seen("range")] == [EXPERT_BYTES] * len(routed("prompt37"))
    assert result.stats.fetched_bytes == hub.range_bytes()
    assert [request.name for request in hub.seen("resolve")] == SHARDS[1:9]
    assert len({request.port for request in hub.seen("range")}) <= 3
    assert {request.token for request in hub.seen("resolve")} == {f"Bearer {hub.token}"}
    assert {request.token for request in hub.seen("range")} == {None}
    assert "up to 835.58 kB of experts may be fetched" in caplog.text
    assert hub.token not in caplog.text
    hub.requests.clear()
    assert_same_bits(prompt="prompt37")
    assert not hub.requests


def test_decoding_fetches_no_guess(hub, tmp_path):
    installed = streaming(hub)
    result = quiet(ID).generate(ids("prompt5"), max_tokens=5, ignore_eos=True)
    assert result.token_ids == quiet().generate(ids("prompt5"), max_tokens=5, ignore_eos=True).token_ids
    used = quiet().logits([*ids("prompt5"), *result.token_ids[:-1]]).expert_ids
    assert present(installed) == {(layer, e) for layer, chosen in enumerate(used, 1) for e in chosen.flat}


def test_a_study_runs_on_it_and_is_the_same_study_once_it_is_whole(hub, tmp_path, caplog):
    streaming(hub)
    options = {"corpus": corpus(tmp_path, [ids("prompt5")]), "top_k": 2, "progress": False}
    streamed = ablate(ID, out=tmp_path / "a", **options)
    assert "may be fetched" in caplog.text
    assert streamed.summary["arms"] == ablate(K3, out=tmp_path / "b", **options).summary["arms"]
    install()
    assert ablate(ID, out=tmp_path / "a", **options).summary["arms"] == streamed.summary["arms"]


def test_a_mirror_that_serves_the_files_itself_gets_the_token(hub):
    hub.redirects = False
    streaming(hub)
    assert_same_bits()
    assert {request.token for request in hub.seen("range")} == {f"Bearer {hub.token}"}


@pytest.mark.parametrize("fault", ["dropped", "stalled", "whole", "short", "long", "elsewhere", 500, 503, 403])
def test_a_fault_is_survived(hub, monkeypatch, fault):
    if fault == "stalled":  # any pause as long as the timeout adds a request to the count
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 2)
    streaming(hub)
    hub.fail(fault, None, fault, fault)
    assert_same_bits()
    assert len(hub.seen("range")) == len(routed()) + 3
    if fault in ("dropped", "stalled"):
        assert hub.range_bytes() < (len(routed()) + 2) * EXPERT_BYTES  # only the rest was asked for
    install()
    assert_release()


@pytest.mark.parametrize("kind", ["api", "resolve", "range"])
def test_a_rate_limit_is_waited_out(hub, kind):
    hub.fail(429, kind=kind)
    install(connections=1)
    first, second, *_ = hub.seen(kind)
    assert second.time - first.time >= 1
    assert_release()


def test_an_address_is_renewed_before_it_expires_and_when_it_is_refused(hub, monkeypatch):
    remote, data = streaming(hub).remote(SHARDS[1]), hub.files[SHARDS[1]]
    assert remote.fetch(5, 50).tobytes() == data[5:50]
    hub.key = "second"
    with ThreadPoolExecutor(4) as pool:
        assert [part.tobytes() for part in pool.map(remote.fetch, range(4), range(1, 5))] == [
            data[n : n + 1] for n in range(4)
        ]
    assert len(hub.seen("resolve")) == 2
    hub.requests.clear()
    later = time.time() + hub.lifetime + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert remote.fetch(5, 50).tobytes() == data[5:50]
    assert [request.kind for request in hub.requests] == ["resolve", "range"]


def test_retries_are_bounded_and_the_refusal_is_shown(hub):
    streaming(hub, connections=1)
    hub.fault = lambda request: 403 if request.kind == "range" else None
    with pytest.raises(K3Error, match=r"layer 1, expert \d+: .*try 8.*403, 'as planned'") as failure:
        quiet(ID).logits([1], top_k=1)
    assert len(hub.seen("range")) == 8
    assert hub.token not in str(failure.value)


def test_offline_a_missing_expert_is_a_clear_error(hub, monkeypatch):
    streaming(hub)
    assert_same_bits()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_bits()
    with pytest.raises(K3Error, match=r"layer \d, expert \d+: .*not on the disk: offline mode"):
        assert_same_bits(prompt="prompt37")


@pytest.mark.parametrize("experts", [0, 3, 40])
def test_the_disk_cache_is_a_bound_and_changes_no_bit(hub, experts):
    installed = streaming(hub, disk_cache=experts * EXPERT_BYTES)

    def taken():
        return sum(512 * installed.partial(name).stat().st_blocks for name in SHARDS[1:9])

    backbone = taken()
    for prompt in ("prompt37", "prompt5"):
        assert_same_bits(prompt=prompt)
        assert experts / 2 <= len(present(installed)) <= experts
        assert taken() <= backbone + (2 * experts + 8) * 4096  # an expert lies in two pages, and a file may need one
    install(stream=True, disk_cache=0)
    assert not present(installed)
    assert not survey(ID, deep=True).damaged


def test_the_least_recently_used_expert_leaves(hub):
    installed, tensors = streaming(hub, disk_cache=2 * EXPERT_BYTES), open_checkpoint(ID).tensors
    for expert in (1, 2, 1, 3):
        next(
            tensor for name, tensor in tensors.items() if f"layers.4.block_sparse_moe.experts.{expert}." in name
        ).read()
    assert present(installed) == {(4, 1), (4, 3)}


@pytest.mark.slow
def test_two_processes_evict_each_others_experts(hub):
    streaming(hub, disk_cache=30 * EXPERT_BYTES)
    assert [process.wait() for process in [reader(0, 500), reader(1, 500)]] == [0, 0]
    assert not survey(ID, deep=True).damaged


@pytest.mark.slow
def test_two_downloads_and_a_reader_share_an_install(hub):
    streaming(hub)
    hub.latency = 0.01
    downloads = [subprocess.Popen([EXECUTABLE, "download", ID], stdout=subprocess.DEVNULL) for _ in "12"]
    assert [process.wait() for process in [reader(0, 2000), *downloads]] == [0, 0, 0]
    assert hub.range_bytes() < SHARD_BYTES
    assert_release()


@pytest.mark.slow
def test_kills_at_random_moments(hub):
    rng = random.Random(0)

    def kill(process, requests):
        requests += len(hub.requests)
        while len(hub.requests) < requests and process.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        return process.wait() == -signal.SIGKILL

    command = [EXECUTABLE, "download", ID, "--connections", "2"]
    kills = [kill(subprocess.Popen([*command, "--stream"]), requests) for requests in (4, 25, 20)]
    install(stream=True, disk_cache=20 * EXPERT_BYTES)
    kills += [kill(reader(seed, 10**5), rng.randrange(20, 60)) for seed in range(2)]
    assert not survey(ID, deep=True).damaged
    assert_same_bits()
    kills += [kill(subprocess.Popen(command), requests) for requests in (5, 8)]
    assert sum(kills) >= 5
    install()
    assert_release()
