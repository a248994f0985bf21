"""A lock between processes on any hosts that share a file system, which a killed holder does not keep.

The system's `flock` may be missing, or may hold on one host only without saying so, as under Lustre's `localflock` and
NFS's `nolock`. So the holder also keeps a lease: a file that it rewrites for as long as it lives.
"""

import contextlib
import errno
import fcntl
import itertools
import math
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

# What `flock` answers where a file system has no locks: Lustre without its flock option, or NFS without its daemon.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_POLL_SECONDS = 0.05
# The holder of a lease rewrites it this often, and one that stays unchanged for much longer has lost its holder.
RENEWAL_SECONDS = 1.0
EXPIRY_SECONDS = 30.0


class LockIsHeld(Exception):
    """A living process holds the lock."""


@contextlib.contextmanager
def locked(path: Path, seconds: float = math.inf) -> Iterator[None]:
    """Hold the lock `path` during the block. Raises `LockIsHeld` if another process still has it after `seconds`."""
    deadline = time.monotonic() + seconds
    lease = path.with_name(f"{path.name}.lease")
    with path.open("ab") as file, contextlib.ExitStack() as stack:
        if _flock(file.fileno(), deadline):
            # Closing the file would leave the lock with the processes that were forked meanwhile.
            stack.callback(fcntl.flock, file.fileno(), fcntl.LOCK_UN)
            # A living holder on this host would have had the system's lock.
            if _holds_lease(lease, _this_host()):
                lease.unlink(missing_ok=True)
        stack.enter_context(_leased(lease, deadline))
        yield


def _this_host() -> bytes:
    """Unlike the host's name, this is the same in all its containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()


def _flock(descriptor: int, deadline: float) -> bool:
    """Take the system's lock, which ends with its process. Returns False if the file system has none."""
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise LockIsHeld from None
            time.sleep(_POLL_SECONDS)
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return False
            raise


@contextlib.contextmanager
def _leased(path: Path, deadline: float) -> Iterator[None]:
    """A lease is a file with its holder's host and token, and a count that rises. No two clocks are compared."""
    token = b"%s %s" % (_this_host(), uuid.uuid4().hex.encode())
    is_taken = _take_lease(path, token)
    while not is_taken:
        _wait_for_lease(path, deadline)
        if _take_lease(path, token):
            # Another process that saw the former lease expire at the same moment may remove this one in its place.
            time.sleep(RENEWAL_SECONDS / 2)
            is_taken = _holds_lease(path, token)
    released = threading.Event()
    renewer = threading.Thread(target=_renew_lease, args=(path, token, released), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        if _holds_lease(path, token):
            path.unlink()


def _take_lease(path: Path, token: bytes) -> bool:
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(token)
    except OSError:
        path.unlink()
        raise
    return True


def _wait_for_lease(path: Path, deadline: float) -> None:
    """Return once there is no lease. Only a sign of life counts against `deadline`."""
    seen = _read_lease(path)
    changed_at = time.monotonic()
    while seen is not None:
        time.sleep(_POLL_SECONDS)
        content = _read_lease(path)
        if content == seen and time.monotonic() - changed_at > EXPIRY_SECONDS:
            path.unlink(missing_ok=True)
            return
        if content != seen:
            seen = content
            changed_at = time.monotonic()
            if content is not None and changed_at >= deadline:
                raise LockIsHeld


def _renew_lease(path: Path, token: bytes, released: threading.Event) -> None:
    counts = itertools.count()
    while not released.wait(RENEWAL_SECONDS):
        # A renewal that fails is made up for by the next.
        with contextlib.suppress(OSError):
            if not _holds_lease(path, token):
                # This process may have been suspended until its lease expired, and would write into another's folder.
                print(f"Error: {path.parent} was removed, or another job has taken it", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            with path.open("r+b") as file:
                file.write(b"%s %d" % (token, next(counts)))


def _holds_lease(path: Path, token: bytes) -> bool:
    return (_read_lease(path) or b"").startswith(token)


def _read_lease(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
