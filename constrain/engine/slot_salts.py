"""The `cache_salt` of the tokens that a backend retains between sessions."""

from collections import defaultdict, deque

from constrain.decoding.protocols import Session

type SlotSalts = dict[int, str | None]
"""The `cache_salt` of each slot's tokens. No task can reuse the tokens of a missing slot."""


def _hash_slot(session: Session, slot: int) -> int:
    return hash(tuple(session.tokens(slot)))


class SlotSaltRegistry:
    """Restores the salts of a model's slots when a session opens.

    A backend can return its cached tokens in another `Session` object and in other slots, so a
    sequence is identified by its hash. Each session type has its own record, because a backend can
    alternate between caches.
    """

    def __init__(self) -> None:
        self.is_enabled = False
        """Set by the model's first salted task. Until then, no sequence is hashed."""
        self._records: dict[type, dict[int, deque[str | None]]] = {}

    def save_salts(self, session: Session, salts: SlotSalts) -> None:
        """Record `salts` for the current tokens of `session`. Call it before `session.release`."""
        if not self.is_enabled:
            return
        salts_by_hash: dict[int, deque[str | None]] = defaultdict(deque)
        for slot in sorted(salts):
            salts_by_hash[_hash_slot(session, slot)].append(salts[slot])
        self._records[type(session)] = salts_by_hash

    def restore_salts(self, session: Session) -> SlotSalts:
        """Return the salts of the newly opened `session`, omitting slots of unknown origin."""
        if not self.is_enabled:
            return dict.fromkeys(range(session.slots))
        salts_by_hash = self._records.pop(type(session), {})
        return {
            slot: salts.popleft()
            for slot in range(session.slots)
            if (salts := salts_by_hash.get(_hash_slot(session, slot)))
        }
