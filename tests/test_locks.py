"""The lock of a folder, on file systems with `flock`, without it, and with one that holds on one host only."""

import errno
import fcntl
import multiprocessing
import os
import signal
import time

import pytest

from flowtt_torchrec import locks
from flowtt_torchrec.locks import LockIsHeld, locked

FORK = multiprocessing.get_context("fork")


def take_away_flock(monkeypatch, number=errno.ENOSYS):
    """With the error `number` 0, every process is on a host of its own, whose locks no other sees."""

    def flock(*_):
        if number:
            raise OSError(number, os.strerror(number))

    if not number:
        monkeypatch.setattr(locks, "_this_host", lambda: b"host of %d." % os.getpid())
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 1.0)


ERRORS = {"flock": None, "Lustre without locks": errno.ENOSYS, "NFS without locks": errno.ENOLCK, "local locks": 0}


@pytest.fixture(params=ERRORS)
def path(request, monkeypatch, tmp_path):
    if request.param != "flock":
        take_away_flock(monkeypatch, ERRORS[request.param])
    return tmp_path / "lock"


def start_holder(path):
    holds = FORK.Event()

    def hold():
        with locked(path):
            holds.set()
            time.sleep(60)

    holder = FORK.Process(target=hold, daemon=True)
    holder.start()
    assert holds.wait(30)
    return holder


def test_a_living_holder_keeps_the_lock_and_a_killed_one_does_not(path):
    holder = start_holder(path)
    for seconds in 0, 1.2:
        with pytest.raises(LockIsHeld), locked(path, seconds):
            pass
    holder.kill()
    holder.join()
    with locked(path, seconds=0):
        pass
    assert list(path.parent.iterdir()) == [path]


def test_processes_that_wait_take_turns(path):
    count = path.with_name("count")
    count.write_text("0")

    def add_one():
        with locked(path):
            before = int(count.read_text())
            time.sleep(0.05)
            count.write_text(str(before + 1))

    processes = [FORK.Process(target=add_one) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert count.read_text() == "4"


def test_a_holder_that_was_suspended_until_its_lease_expired_does_not_go_on(tmp_path, monkeypatch):
    take_away_flock(monkeypatch)
    holder = start_holder(tmp_path / "lock")
    os.kill(holder.pid, signal.SIGSTOP)
    with locked(tmp_path / "lock", seconds=0):
        os.kill(holder.pid, signal.SIGCONT)
        holder.join(10)
    assert holder.exitcode == -signal.SIGKILL


def test_the_lock_of_a_holder_that_was_killed_on_this_host_is_free_at_once(tmp_path):
    holder = start_holder(tmp_path / "lock")
    holder.kill()
    holder.join()
    start = time.monotonic()
    with locked(tmp_path / "lock", seconds=0):
        assert time.monotonic() - start < locks.EXPIRY_SECONDS / 2
