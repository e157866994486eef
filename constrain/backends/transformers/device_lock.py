"""A global lock for the MPS device, because concurrent use by two threads crashes the process."""

import contextlib
from typing import Any

from constrain.utils.fork_safety import ForkSafeLock

_lock = ForkSafeLock()


def requires_device_lock(device: Any) -> bool:
    return bool(device.type == "mps")


def lock_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Return the lock for any work on `device`. Never hold it while waiting for the scheduler."""
    return _lock if requires_device_lock(device) else contextlib.nullcontext()


class DeviceLockedSession:
    """A session proxy that holds the device lock during every method call."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._session, name)

        def call_with_lock(*arguments: Any) -> Any:
            with _lock:
                return attribute(*arguments)

        return call_with_lock if callable(attribute) else attribute
