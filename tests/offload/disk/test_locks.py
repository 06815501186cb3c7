"""Our locks, against those of a released version, which calls `flock` itself."""

import contextlib
import fcntl
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kimi_k3 import K3Error
from kimi_k3.offload.disk.locks import exclusive, is_held, owning


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "lock"


@contextlib.contextmanager
def held_by_a_release(lock, kind=fcntl.LOCK_EX):
    with lock.open("a+") as file:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        yield


@pytest.mark.parametrize("hold", [exclusive, owning])
def test_a_release_is_kept_out_until_the_lock_is_let_go(lock, hold):
    with hold(lock, "busy"), pytest.raises(BlockingIOError), held_by_a_release(lock):
        pass
    assert not is_held(lock)


def test_a_lock_that_a_release_holds_is_refused_and_seen(lock):
    with held_by_a_release(lock):
        assert is_held(lock)
        with pytest.raises(K3Error, match=r"^It is in use\.$"), owning(lock, "It is in use."):
            pass


def test_two_who_ask_do_not_take_each_other_for_the_holder(lock):
    with held_by_a_release(lock, fcntl.LOCK_SH):
        assert not is_held(lock)


@pytest.mark.parametrize(("doing", "said"), [(None, []), ("saving", ["Waiting for another process that is saving."])])
def test_waiting(lock, caplog, doing, said):
    entered = threading.Event()

    def enter():
        with exclusive(lock, doing):
            entered.set()

    with ThreadPoolExecutor(1) as pool:
        with held_by_a_release(lock):
            pool.submit(enter)
            assert not entered.wait(0.5)
        assert entered.wait(10)
    assert caplog.messages == said


def test_threads_take_turns(lock):
    inside = []

    def count_others(_):
        with exclusive(lock):
            inside.append(None)
            time.sleep(0.001)
            inside.pop()
            return len(inside)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(count_others, range(100))) == {0}


@pytest.mark.parametrize("hold", [exclusive, owning])
def test_the_file_stays_as_it_was(lock, hold):
    lock.write_text("kept")
    lock.chmod(0o600)
    with hold(lock, "busy"):
        pass
    assert (lock.read_text(), stat.S_IMODE(lock.stat().st_mode)) == ("kept", 0o600)


@pytest.mark.parametrize("hold", [exclusive, owning])
def test_a_failure_of_the_work_is_not_blamed_on_the_lock(lock, hold):
    with pytest.raises(FileNotFoundError), hold(lock, "busy"):
        lock.with_name("absent").read_bytes()
    assert not is_held(lock)
