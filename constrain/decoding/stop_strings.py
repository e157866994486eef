"""Detection of stop strings in the answer of an output."""

from collections.abc import Sequence

from constrain.decoding.cursor import ReplyCursor


def find_stop_string(
    cursor: ReplyCursor, stop_strings: Sequence[bytes], previous_byte_count: int
) -> int | None:
    """Return the offset in `cursor.data` of the first stop string that the last token completed.

    `previous_byte_count` is the length of `cursor.data` before that token. Return None if there is
    no match, or outside the answer, such as in reasoning or a tool call.
    """
    segment = cursor.matcher.get_active_segment()
    if segment is None or segment.pointer:
        return None
    offsets = [
        cursor.data.find(stop_string, max(previous_byte_count - len(stop_string), segment.start))
        for stop_string in stop_strings
    ]
    return min((offset for offset in offsets if offset >= 0), default=None)
