"""A packed session for LongRoPE, which has separate frequencies for short and long sequences.

The model selects the frequencies by the largest position in a forward pass.
"""

from collections.abc import Sequence
from typing import Any

from constrain.backends.transformers.packed_session import PackedSession
from constrain.decoding.logits import Logits
from constrain.decoding.protocols import Feed


def get_short_rope_max_length(model: Any) -> int | None:
    """Return the maximum length that uses the short frequencies, or None without LongRoPE."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return int(rope["original_max_position_embeddings"])


class LongRopeSession(PackedSession):
    """Runs short and long sequences in separate passes. No slot mixes short and long keys."""

    def __init__(
        self, model: Any, slot_count: int, context_size: int, short_rope_max_length: int
    ) -> None:
        # A recomputed prefix no longer shares its cells.
        super().__init__(
            model, slot_count, context_size, reserved_cell_count=slot_count * short_rope_max_length
        )
        self._short_max_length = short_rope_max_length
        self._has_long_keys = [
            len(self.tokens(slot)) > short_rope_max_length for slot in range(slot_count)
        ]

    def copy(self, source: int, target: int, length: int) -> None:
        super().copy(source, target, length)
        self._has_long_keys[target] = self._has_long_keys[source]

    def release(self) -> None:
        # The next session infers the key type of a cached prefix from its length.
        for slot in range(self.slots):
            if self._has_long_keys[slot] and len(self.tokens(slot)) <= self._short_max_length:
                self.truncate(slot, 0)
        super().release()

    def evaluate(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        logits_by_slot: dict[int, list[Logits]] = {feed.slot: [] for feed in feeds}
        for is_long in (False, True):
            parts = [self._select_feed_part(feed, is_long) for feed in feeds]
            batch = [self._match_key_type(part, is_long) for part in parts if part is not None]
            if batch:
                for feed, rows in zip(batch, super().evaluate(batch), strict=True):
                    logits_by_slot[feed.slot] += rows
        return list(logits_by_slot.values())

    def _select_feed_part(self, feed: Feed, is_long: bool) -> Feed | None:
        """Return the part of `feed` for the long or the short pass, or None if it has none.

        A feed that crosses the length threshold can request logits from both passes.
        """
        if feed.start + len(feed.tokens) <= self._short_max_length:
            return None if is_long else feed
        outputs = [
            position for position in feed.outputs if (position >= self._short_max_length) == is_long
        ]
        if is_long:
            return feed._replace(outputs=outputs)
        if not outputs:
            return None
        return Feed(feed.slot, feed.start, feed.tokens[: outputs[-1] + 1 - feed.start], outputs)

    def _match_key_type(self, feed: Feed, is_long: bool) -> Feed:
        """Return `feed`, extended to recompute its slot if the cached keys have the other type."""
        if self._has_long_keys[feed.slot] == is_long:
            return feed
        tokens = [*self.tokens(feed.slot)[: feed.start], *feed.tokens]
        self.truncate(feed.slot, 0)
        self._has_long_keys[feed.slot] = is_long
        return Feed(feed.slot, 0, tokens, feed.outputs)
