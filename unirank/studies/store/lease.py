"""A lock on a study that holds across the homes that share a storage, also an object store without file locks.

A process writes a lease file and then lists the others. Of two that do so at once, at least one sees the other, because
listings are strongly consistent on disks, S3 and GCS. The holder renews its file, so that a lost machine's expires.
"""

import contextlib
import logging
import random
import threading
import time
import uuid
from collections.abc import Iterator

from unirank.display import ProgressCallback
from unirank.processes import get_process_identity, has_process_exited
from unirank.storage import Location, wrap_storage_errors

LEASE_SECONDS = 90.0
_RENEWALS_PER_LEASE = 6
_MAX_POLL_SECONDS = 2.0

_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def hold_lease(directory: Location, callback: ProgressCallback) -> Iterator[None]:
    """Hold the only live lease in `directory`. While another process has one, wait, and tell `callback` once.

    Raises `StorageError` if the storage fails before the lease is acquired.
    """
    lease_file, identity = directory / uuid.uuid4().hex, get_process_identity().encode()
    is_released = threading.Event()

    def renew_lease() -> None:
        while not is_released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                lease_file.write_bytes(identity)
            except OSError as error:
                _logger.info("Cannot renew the lease %s: %s", lease_file, error)

    renewal_thread = threading.Thread(target=renew_lease, name="unirank-lease", daemon=True)
    try:
        with wrap_storage_errors(directory):
            _acquire_lease(lease_file, identity, callback)
        renewal_thread.start()
        yield
    finally:
        is_released.set()
        if renewal_thread.is_alive():
            renewal_thread.join()
        with contextlib.suppress(OSError):  # it then expires
            lease_file.delete()


def _acquire_lease(lease_file: Location, identity: bytes, callback: ProgressCallback) -> None:
    has_reported = False
    while True:
        lease_file.write_bytes(identity)
        if not (holder := _find_other_holder(lease_file)):
            return
        lease_file.delete()
        if not has_reported:
            callback.on_message(f"Waiting for another command, on {holder.split()[0]}, that is running the same study.")
            has_reported = True
        time.sleep(random.SystemRandom().uniform(0, _MAX_POLL_SECONDS))  # so that two contenders don't collide again


def _find_other_holder(lease_file: Location) -> str | None:
    """Return the process identity in another live lease, and delete the expired ones."""
    now_ns = lease_file.get_file_info().mtime_ns  # the storage's clock, since those of the machines can differ
    for file in lease_file.parent.list_children():
        if file == lease_file or file.name.startswith("."):
            continue
        with contextlib.suppress(FileNotFoundError):  # it was released after the listing
            holder, renewed_ns = file.read_bytes().decode(), file.get_file_info().mtime_ns
            if renewed_ns and now_ns - renewed_ns < LEASE_SECONDS * 1e9 and not has_process_exited(holder):
                return holder
            file.delete()
    return None
