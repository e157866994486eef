"""Slot allocation and prefix caching for a session."""

from collections.abc import Iterable, Sequence

from constrain.decoding.protocols import Session, SlidingWindowSession
from constrain.engine.slot_salts import SlotSaltRegistry

PREFIX_SLOT_COUNT = 2
"""The number of slots that a session which cannot rewind reserves for shared prefixes.

Each stores a complete recurrent state. Two can hold a system prompt and a document after it.
"""


def get_common_prefix_length(left: Sequence[int], right: Sequence[int]) -> int:
    """Return the common prefix length by bisecting slices, which is faster than a Python loop."""
    low = 0
    high = min(len(left), len(right))
    while low < high:
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class SlotAllocator:
    """Allocates the slots of `session`. An idle slot caches its tokens until they are evicted.

    Tokens are compared and reused only within one `cache_salt`, and None is a salt of its own.
    """

    def __init__(self, session: Session, salt_registry: SlotSaltRegistry) -> None:
        self.session = session
        self._salt_registry = salt_registry
        self._salts = salt_registry.restore_salts(session)
        self._sliding_window_session = (
            session if isinstance(session, SlidingWindowSession) else None
        )
        prefix_slot_count = 0 if session.can_rewind else min(PREFIX_SLOT_COUNT, session.slots - 1)
        self._idle_slots = set(range(session.slots - prefix_slot_count))
        self._prefix_slots = range(session.slots - prefix_slot_count, session.slots)

    @property
    def has_idle_slot(self) -> bool:
        return bool(self._idle_slots)

    @property
    def has_prefix_slots(self) -> bool:
        return bool(self._prefix_slots)

    def list_cached_sequences(self, cache_salt: str | None) -> list[Sequence[int]]:
        return [
            self.session.tokens(slot) for slot, salt in self._salts.items() if salt == cache_salt
        ]

    def find_longest_cached_prefix(
        self, tokens: Sequence[int], cache_salt: str | None
    ) -> tuple[int, int]:
        """Return the slot with the longest reusable prefix of `tokens`, and its length."""
        lengths = [
            self._get_reusable_length(slot, tokens, cache_salt)
            for slot in range(self.session.slots)
        ]
        max_length = max(lengths)
        source_slots = [slot for slot, length in enumerate(lengths) if length == max_length]
        # Prefer an idle slot, which can be reused without a copy.
        return next(
            (slot for slot in source_slots if slot in self._idle_slots), source_slots[0]
        ), max_length

    def _get_reusable_length(self, slot: int, tokens: Sequence[int], cache_salt: str | None) -> int:
        if slot not in self._salts or self._salts[slot] != cache_salt:
            return 0
        shared_length = get_common_prefix_length(self.session.tokens(slot), tokens)
        return shared_length if self.can_resume(slot, shared_length) else 0

    def can_resume(self, slot: int, length: int) -> bool:
        """Return True if decoding can continue from the first `length` tokens of `slot`."""
        if not self.session.can_rewind:
            return length == len(self.session.tokens(slot))
        session = self._sliding_window_session
        return session is None or session.can_resume(slot, length)

    def allocate_slot(self, source_slot: int, prefix_length: int, cache_salt: str | None) -> int:
        """Return a slot that contains exactly the first `prefix_length` tokens of `source_slot`."""
        if prefix_length and source_slot in self._idle_slots:
            slot = source_slot
            self.session.truncate(slot, prefix_length)
        else:
            slot = self._sort_by_length(self._idle_slots)[0]
            self.session.truncate(slot, 0)
            self._salts.pop(slot, None)
            if prefix_length:
                self.session.copy(source_slot, slot, prefix_length)
        self._idle_slots.remove(slot)
        self._salts[slot] = cache_salt
        if cache_salt is not None:
            self._salt_registry.is_enabled = True
        return slot

    def release_slot(self, slot: int) -> None:
        self._idle_slots.add(slot)

    def cache_prefix(self, slot: int) -> None:
        """Copy the state of `slot` to the prefix slot that shares the fewest tokens with it."""
        tokens = self.session.tokens(slot)
        cache_salt = self._salts[slot]

        def rank_slot(prefix_slot: int) -> tuple[int, int]:
            shared_length = self._get_reusable_length(prefix_slot, tokens, cache_salt)
            return shared_length, len(self.session.tokens(prefix_slot))

        target_slot = min(self._prefix_slots, key=rank_slot)
        self.session.truncate(target_slot, 0)
        self._salts[target_slot] = cache_salt
        self.session.copy(slot, target_slot, len(tokens))

    def try_free_cells(self, cell_count: int, preserve_prefixes: bool = False) -> bool:
        """Evict the minimum of cached tokens to free `cell_count` cells, or return False."""
        session = self.session
        if session.free_cells >= cell_count:
            return True
        evictable_slots = self._sort_by_length(self._idle_slots)
        if not preserve_prefixes:
            evictable_slots += self._prefix_slots
        if (
            session.free_cells + sum(len(session.tokens(slot)) for slot in evictable_slots)
            < cell_count
        ):
            return False
        for slot in evictable_slots:
            if session.can_rewind:
                missing_cell_count = cell_count - int(session.free_cells)
                session.truncate(slot, max(len(session.tokens(slot)) - missing_cell_count, 0))
            if session.free_cells < cell_count:
                session.truncate(slot, 0)
            if session.free_cells >= cell_count:
                return True
        return False

    def clear_idle_slots(self) -> None:
        for slot in self._idle_slots:
            self.session.truncate(slot, 0)

    def release_session(self) -> None:
        """Save the slots' salts for the next session, and release this one."""
        try:
            self._salt_registry.save_salts(self.session, self._salts)
        finally:
            self.session.release()

    def _sort_by_length(self, slots: Iterable[int]) -> list[int]:
        return sorted(slots, key=lambda slot: (len(self.session.tokens(slot)), slot))
