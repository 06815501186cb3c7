"""The processes of one run: joining them by `jax.distributed`, and the small messages between them."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from kimi_k3.compat import distributed_state, has_heartbeat, listen_for_collectives_at
from kimi_k3.errors import K3Error
from kimi_k3.offload.machine import collective

AUTO = "auto"
MAX_PROCESSES = 1024
HEARTBEAT_SECONDS, JOINING_SECONDS = 30, 300
SHORT_BYTES = 1024  # a message within this takes one collective

Value = TypeVar("Value")
Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Hosts:
    """Every process must make the same calls in the same order.

    A process that is alone sends nothing, so callers never ask how many there are, or which one they are.
    """

    index: int = 0
    count: int = 1

    @property
    def can_recover(self) -> bool:
        """Whether work may go on after an error. Other processes would know nothing of it, and fall out of step."""
        return self.count == 1

    def owner(self, expert: Any) -> Any:
        return expert % self.count

    def devices(self, platform: str, each: int) -> tuple[Any, ...]:
        """The first `each` devices of every process."""
        found = (jax.local_devices(None if self.count == 1 else process, platform) for process in range(self.count))
        return tuple(device for devices in found for device in devices[:each])

    def exchange(self, message: bytes) -> list[bytes]:
        """Send a message to all processes, and return every process's message."""
        if self.count == 1:
            return [message]
        framed = len(message).to_bytes(8, "little") + message
        frames = self._gather(framed, SHORT_BYTES)
        stops = [8 + int.from_bytes(frame[:8], "little") for frame in frames]
        if max(stops) > SHORT_BYTES:
            frames = self._gather(framed, 1 << (max(stops) - 1).bit_length())  # few sizes, so few compilations
        return [frame[8:stop] for frame, stop in zip(frames, stops, strict=True)]

    def tell(self, value: Any) -> list[Any]:
        """Send a value to all processes as JSON, and return every process's value."""
        return list(map(json.loads, self.exchange(json.dumps(value, default=str).encode())))

    def on_first(self, work: Callable[[], Value]) -> Value | None:
        """Only the first process does the work, since only it has the run's folder. The others do not wait."""
        return work() if self.index == 0 else None

    def from_first(self, work: Callable[[], Any]) -> Any:
        """The first process does the work, and every process gets the result, as JSON."""
        return self.tell(self.on_first(work))[0]

    def gather_on_first(
        self, values: list[Value], encode: Callable[[list[Value]], bytes], decode: Callable[[bytes], list[Value]]
    ) -> list[Value]:
        """The first process gets every process's values, and the others get none."""
        if self.count == 1:
            return values
        messages = self.exchange(encode(values) if values else b"")
        return self.on_first(lambda: [value for message in messages if message for value in decode(message)]) or []

    def others_then_first(self, on_others: Callable[[], object], on_first: Callable[[], object]) -> None:
        """The first process begins once all the others have finished. No process returns before it has finished too."""
        if self.index:
            on_others()
        self.exchange(b"")
        self.on_first(on_first)
        self.exchange(b"")

    def agree(self, facts: Facts | Callable[[], Facts]) -> None:
        """Refuse, on every process, facts that differ between them. A process that does not know one gives None.

        Give facts that are costly to find as a function, which a process that is alone does not call.
        """
        if self.count == 1:
            return
        ours = facts() if callable(facts) else facts
        told = self.tell({name: None if value is None else _brief(value) for name, value in ours.items()})
        for name in dict.fromkeys(name for theirs in told for name in theirs):
            known = [(n, said.get(name, "nothing")) for n, said in enumerate(told) if said.get(name, "") is not None]
            for process, value in known:
                if value != known[0][1]:
                    raise K3Error(
                        f"The processes differ in {name}: process {known[0][0]} has {known[0][1]}, and process "
                        f"{process} has {value}. Give them all the same command, model and software."
                    )

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        row = np.frombuffer(data[:size].ljust(size), np.uint8)[None]
        [rows] = collective.run(collective.gather, self.devices("cpu", 1), [row])
        return [row.tobytes() for row in np.asarray(rows)]


ALONE = Hosts()


def _brief(value: Any) -> str:
    text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
    text = text[1:-1] if isinstance(value, list) else text
    return text if len(text) <= 60 else f"the hash {hashlib.sha256(text.encode()).hexdigest()[:12]}"


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    """Silence standard output, which is for results: Gloo prints to it during the first collective."""
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def require_place(num_processes: int | None, process_id: int | None) -> Hosts:
    if not (isinstance(num_processes, int) and 1 <= num_processes <= MAX_PROCESSES):
        raise K3Error(f"Give --num_processes, from 1 to {MAX_PROCESSES}.")
    if not isinstance(process_id, int) or process_id not in range(num_processes):
        raise K3Error(f"Give --process_id, from 0 to {num_processes - 1}.")
    return Hosts(process_id, num_processes)


@functools.cache
def join(coordinator: str | None, num_processes: int | None, process_id: int | None) -> bool:
    """Wait for the other processes, before JAX starts a back end. Returns whether there are any to work with."""
    if coordinator is None:
        if (num_processes, process_id) != (None, None):
            raise K3Error("--num_processes and --process_id need --coordinator, as HOST:PORT of process 0.")
        return False
    if coordinator != AUTO:
        if not (address := re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", coordinator)) or int(address[2]) > 65535:
            raise K3Error(
                f"--coordinator is HOST:PORT of process 0, or {AUTO} under Slurm or MPI; not {coordinator!r:.80}."
            )
        if (num_processes, process_id) != (None, None):
            require_place(num_processes, process_id)
    if not has_heartbeat():
        raise K3Error(f"Several processes need jax 0.10 or later, and this is {jax.__version__}.")
    if coordinator == AUTO and jax.distributed.is_initialized():
        return True
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    loopback = re.match(r"localhost:|127\.|\[::1\]", coordinator)  # otherwise JAX listens on every interface
    options: dict[str, Any] = {"heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
    options["coordinator_bind_address"] = coordinator if loopback else None
    try:
        jax.distributed.initialize(None if coordinator == AUTO else coordinator, num_processes, process_id, **options)
    except ValueError as error:
        lacking = "--coordinator HOST:PORT, " * (coordinator == AUTO) + "--num_processes and --process_id"
        raise K3Error(f"Give {lacking}. JAX finds them itself only under Slurm or Open MPI.") from error
    except RuntimeError as error:
        if "RPC server" in str(error):
            raise K3Error(f"Process 0 cannot listen at {coordinator}. Give --coordinator a free port.") from error
        raise K3Error(f"Could not join the other processes: {error!s:.300}") from error
    listen_for_collectives_at(own_address(distributed_state()))
    return True


def own_address(state: Any) -> str:
    """Where the others can reach this host. Gloo would take its name's address, which is often a loopback one.

    It is the address from which the coordinator is reached. If that is loopback, this is the coordinator's own host,
    and a process on another one knows its address.
    """
    host, _, port = state.coordinator_address.rpartition(":")
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
    family, kind, _, _, coordinator = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(coordinator)  # which sends nothing
        own = probe.getsockname()[0]
    state.client.key_value_set(f"kimi-k3/coordinator/{state.process_id}", coordinator[0])
    keys = (f"kimi-k3/coordinator/{process}" for process in range(state.num_processes))
    seen = (state.client.blocking_key_value_get(key, 1000 * JOINING_SECONDS) for key in keys)
    return next((address for address in itertools.chain([own], seen) if not ip_address(address).is_loopback), own)
