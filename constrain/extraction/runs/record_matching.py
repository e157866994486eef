"""Matching of input rows to records after rows were added, moved, renamed or changed."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from constrain.extraction.rows.columns import InputRow
from constrain.extraction.runs.digests import RecordDigest
from constrain.extraction.runs.formats import normalize_id


class RecordIdentity(NamedTuple):
    id: str
    text_digest: str | None
    """None if the record has no digest."""

    @classmethod
    def from_row(cls, row: InputRow) -> RecordIdentity:
        return cls(normalize_id(row.id), RecordDigest.from_row(row).text_digest)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> RecordIdentity:
        digest = RecordDigest.from_record(record)
        return cls(normalize_id(record["id"]), digest and digest.text_digest)


_MATCH_KEY_FUNCTIONS: list[Callable[[RecordIdentity], Hashable]] = [
    lambda identity: identity,
    lambda identity: identity.text_digest,
    lambda identity: identity.id,
]
"""The keys by which rows and records are matched, in order of decreasing reliability."""


def match_rows_to_records(
    row_identities: Sequence[RecordIdentity], record_identities: Sequence[RecordIdentity]
) -> dict[int, int]:
    """Return a one-to-one mapping from row index to record index, omitting unmatched rows."""
    record_index_by_row: dict[int, int] = {}
    for get_match_key in _MATCH_KEY_FUNCTIONS:
        matched_indexes = set(record_index_by_row.values())
        unmatched_indexes: dict[Hashable, deque[int]] = defaultdict(deque)
        for record_index, record in enumerate(record_identities):
            if record_index not in matched_indexes:
                unmatched_indexes[get_match_key(record)].append(record_index)
        for row_index, row in enumerate(row_identities):
            if row_index not in record_index_by_row and unmatched_indexes.get(get_match_key(row)):
                record_index_by_row[row_index] = unmatched_indexes[get_match_key(row)].popleft()
    return record_index_by_row


def enumerate_occurrences(ids: Sequence[str]) -> list[tuple[str, int]]:
    """Pair each of `ids` with the number of its previous occurrences, to form a unique key."""
    occurrence_counts: Counter[str] = Counter()
    keys = []
    for record_id in ids:
        keys.append((record_id, occurrence_counts[record_id]))
        occurrence_counts[record_id] += 1
    return keys
