"""Character sets, represented as sorted, disjoint, inclusive ranges of code points."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import islice

from constrain.compiler.grammar.step_budget import consume_steps

type CharSet = tuple[tuple[int, int], ...]

MAX_CODE_POINT = 0x10FFFF
# Surrogates have no UTF-8 encoding, so no output can contain one.
ALL_CHARACTERS: CharSet = ((0, 0xD7FF), (0xE000, MAX_CODE_POINT))
NON_ASCII: CharSet = ((0x80, 0xD7FF), (0xE000, MAX_CODE_POINT))


def from_characters(text: Iterable[str]) -> CharSet:
    return merge_ranges((ord(char), ord(char)) for char in text)


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def intersect_ranges(left: CharSet, right: CharSet) -> CharSet:
    intersection = []
    left_index = right_index = 0
    while left_index < len(left) and right_index < len(right):
        low = max(left[left_index][0], right[right_index][0])
        high = min(left[left_index][1], right[right_index][1])
        if low <= high:
            intersection.append((low, high))
        if left[left_index][1] < right[right_index][1]:
            left_index += 1
        else:
            right_index += 1
    return tuple(intersection)


def invert_ranges(charset: CharSet) -> CharSet:
    starts = [0, *(high + 1 for _, high in charset)]
    ends = [*(low - 1 for low, _ in charset), MAX_CODE_POINT]
    return intersect_ranges(
        tuple((start, end) for start, end in zip(starts, ends, strict=True) if start <= end),
        ALL_CHARACTERS,
    )


def subtract_ranges(left: CharSet, right: CharSet) -> CharSet:
    return intersect_ranges(left, invert_ranges(right))


def has_character(charset: CharSet, char: str) -> bool:
    index = bisect_right(charset, (ord(char), MAX_CODE_POINT + 1))
    return index > 0 and charset[index - 1][1] >= ord(char)


def count_characters(charset: CharSet) -> int:
    return sum(high - low + 1 for low, high in charset)


def iterate_characters(charset: CharSet) -> Iterator[str]:
    return (chr(code_point) for low, high in charset for code_point in range(low, high + 1))


_CHARSETS_BY_PREFERENCE: tuple[CharSet, ...] = (
    ((0x61, 0x7A),),
    ((0x30, 0x39),),
    ((0x41, 0x5A),),
    ((0x20, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0x7E)),
    ((0x0A, 0x0A),),
    ((0xA1, MAX_CODE_POINT),),
    ((0x00, 0x09), (0x0B, 0x1F), (0x7F, 0xA0)),
)


def select_representatives(charset: CharSet, max_count: int = 1) -> str:
    """Return up to `max_count` characters of `charset`, alphanumerics first and controls last."""
    ranked_characters = (
        char
        for preferred_charset in _CHARSETS_BY_PREFERENCE
        for char in iterate_characters(intersect_ranges(charset, preferred_charset))
    )
    return "".join(islice(ranked_characters, max_count))


def partition_characters(character_sets: Iterable[CharSet]) -> list[CharSet]:
    """Partition the union of `character_sets` into classes of characters with equal membership."""
    # A sweep line over the range boundaries. Bit i of a mask represents the i-th character set.
    toggle_mask_by_boundary: dict[int, int] = {}
    for index, charset in enumerate(character_sets):
        consume_steps(len(charset))
        for low, high in charset:
            toggle_mask_by_boundary[low] = toggle_mask_by_boundary.get(low, 0) ^ (1 << index)
            toggle_mask_by_boundary[high + 1] = toggle_mask_by_boundary.get(high + 1, 0) ^ (
                1 << index
            )
    ranges_by_mask: dict[int, list[tuple[int, int]]] = {}
    membership_mask = start = 0
    for boundary in sorted(toggle_mask_by_boundary):
        if membership_mask:
            ranges_by_mask.setdefault(membership_mask, []).append((start, boundary - 1))
        membership_mask = membership_mask ^ toggle_mask_by_boundary[boundary]
        start = boundary
    return [tuple(ranges) for ranges in ranges_by_mask.values()]


def split_utf8(data: bytes) -> tuple[str, bytes] | None:
    """Split `data` into its text and a trailing incomplete character. Return None if not UTF-8."""
    try:
        return data.decode(), b""
    except UnicodeDecodeError as error:
        if error.reason != "unexpected end of data":
            return None
        return data[: error.start].decode(), data[error.start :]


def from_utf8_prefix(prefix: bytes) -> CharSet:
    """Return the characters whose UTF-8 encoding starts with the incomplete sequence `prefix`."""
    byte_count = 2 if prefix[0] < 0xE0 else 3 if prefix[0] < 0xF0 else 4
    high_bits = prefix[0] & (0xFF >> (byte_count + 1))
    for byte in prefix[1:]:
        high_bits = high_bits << 6 | byte & 0x3F
    missing_bit_count = 6 * (byte_count - len(prefix))
    min_code_point = (0x80, 0x800, 0x10000)[byte_count - 2]
    return intersect_ranges(
        (
            (
                max(min_code_point, high_bits << missing_bit_count),
                ((high_bits + 1) << missing_bit_count) - 1,
            ),
        ),
        ALL_CHARACTERS,
    )
