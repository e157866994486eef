"""The server's address, API key and limits."""

import ipaddress
from dataclasses import dataclass, field

import constrain


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Server settings. A `host` that is not a loopback address requires an `api_key`."""

    host: str = "127.0.0.1"
    port: int = 8000
    """The TCP port. 0 selects any free port."""
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 4 << 20
    max_queue: int = 256
    """The maximum number of running and waiting outputs."""
    batch_size: int | None = None
    """The maximum number of outputs per batch. None keeps the `constrain.set_batch_size` value."""

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise constrain.InvalidOption("api_key is empty; pass a non-blank key, or None")
        if self.api_key is None and not is_loopback(self.host):
            raise constrain.InvalidOption(
                f"host={self.host!r} is reachable from other machines, so it requires an API key; "
                "set CONSTRAIN_API_KEY, or pass --api-key"
            )
        if not 0 <= self.port <= 65535:
            raise constrain.InvalidOption(f"port must be from 0 to 65535, not {self.port}")
        if min(self.max_body_bytes, self.max_queue) < 1:
            raise constrain.InvalidOption(
                f"max_body_bytes={self.max_body_bytes} and max_queue={self.max_queue} "
                "must both be at least 1"
            )
