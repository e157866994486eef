"""Layout analysis: puts the lines of a page in reading order and detects columns and tables."""

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Iterator

from constrain.extraction.documents.document import BoundingBox
from constrain.extraction.documents.lines import (
    CELL_GAP_RATIO,
    PROSE_GAP_RATIO,
    LayoutLine,
    Phrase,
    group_into_lines,
    is_right_to_left,
    merge_into_cells,
)

type LayoutRow = list[Phrase | None]
"""The cells of a line aligned to table columns, with None for each empty cell."""
type _Column = tuple[float, float]

_MIN_PROSE_WORD_COUNT = 4
_MAX_GUTTER_CANDIDATES = 3
_HANGING_INDENT_POINTS = 5
_ALIGNMENT_TOLERANCE_POINTS = 1
_MAX_ROW_GAP_RATIO = 3.0
"""A multiple of the text height. Rows with a larger gap belong to different tables."""
_MAX_COLUMN_COUNT = 200
_MAX_HEADER_ROW_COUNT = 2
_get_left_edge = operator.itemgetter(0)
_get_right_edge = operator.itemgetter(1)


def split_into_blocks(lines: list[LayoutLine]) -> Iterator[list[LayoutRow]]:
    """Yield the blocks of a page in reading order. A block is a table or a single line."""
    stack = [lines]
    while stack:
        lines = stack.pop()
        if regions := _split_at_gutter(lines):
            stack += reversed(regions)
        else:
            yield from map(_align_table, _group_into_tables(_move_values_after_labels(lines)))


def _move_values_after_labels(lines: list[LayoutLine]) -> list[LayoutLine]:
    """Reorder `lines` so that a value directly follows the label above it.

    A line of another block can have a vertical position between the two.
    """
    lines = list(lines)
    for index in range(len(lines) - 2):
        label, middle_line, value_line = lines[index][-1], lines[index + 1], lines[index + 2]
        is_unobstructed = not any(
            cell.box.left < label.box.right and label.box.left < cell.box.right
            for cell in middle_line
        )
        is_below_label = (
            abs(value_line[0].box.left - label.box.left)
            < label.height
            > value_line[0].box.top - label.box.bottom
        )
        if label.text.endswith(":") and len(value_line) == 1 and is_unobstructed and is_below_label:
            lines[index + 1 : index + 3] = [value_line, middle_line]
    return lines


def _has_prose_length(cell: Phrase) -> bool:
    return len(cell.words) >= _MIN_PROSE_WORD_COUNT


def _is_prose(cells: list[Phrase]) -> bool:
    """Return True if `cells` are mostly long and many start mid-sentence, unlike table cells."""
    long_cells = list(filter(_has_prose_length, cells))
    continuation_cells = [
        cell for cell in long_cells if cell.text[0].isalpha() and not cell.text[0].isupper()
    ]
    return (
        len(long_cells) >= max(2, len(cells) / 2) and len(continuation_cells) >= len(long_cells) / 3
    )


def _split_at_gutter(lines: list[LayoutLine]) -> list[list[LayoutLine]]:
    """Split `lines` around two columns of prose, or return [] if there are none.

    The result contains the lines above the columns, each column, and the lines below.
    """
    left_edge_counts = Counter(
        round(cell.box.left) for line in lines for cell in line if _has_prose_length(cell)
    )
    for edge, _ in left_edge_counts.most_common(_MAX_GUTTER_CANDIDATES + 1):
        # An opening quotation mark can extend into the gutter.
        gutter = edge - _HANGING_INDENT_POINTS
        start = 0
        groups = itertools.groupby(lines, lambda line: _is_crossed_at(line, gutter))  # noqa: B023
        for is_crossed, group in groups:
            band = list(group)
            left_cells = [cell for line in band for cell in line if cell.box.left < gutter]
            right_cells = [cell for line in band for cell in line if cell.box.left >= gutter]
            if not is_crossed and _is_prose(left_cells) and _is_prose(right_cells):
                columns = [
                    group_into_lines(left_cells, PROSE_GAP_RATIO),
                    group_into_lines(right_cells, PROSE_GAP_RATIO),
                ]
                if is_right_to_left(" ".join(cell.text for cell in right_cells)):
                    columns.reverse()
                return [lines[:start], *columns, lines[start + len(band) :]]
            start += len(band)
    return []


def _is_crossed_at(line: LayoutLine, position: float) -> bool:
    return any(cell.box.left < position < cell.box.right for cell in line)


def _find_overlapping_columns(cell: Phrase, columns: list[_Column]) -> range:
    """Return the indices of the `columns`, which are sorted and disjoint, that `cell` overlaps."""
    first_index = bisect.bisect_right(columns, cell.box.left, key=_get_right_edge)
    return range(first_index, bisect.bisect_left(columns, cell.box.right, key=_get_left_edge))


def _count_misaligned_cells(line: LayoutLine, columns: list[_Column]) -> int:
    """Return the number of cells in `line` that span several columns or share a column."""
    overlaps = [_find_overlapping_columns(cell, columns) for cell in line]
    first_indices = [indices[0] for indices in overlaps if indices]
    return (
        sum(len(indices) > 1 for indices in overlaps) + len(first_indices) - len(set(first_indices))
    )


def _extend_columns(columns: list[_Column], line: LayoutLine) -> list[_Column]:
    """Return `columns`, widened or supplemented to cover the cells of `line`."""
    overlaps = [_find_overlapping_columns(cell, columns) for cell in line]
    cell_counts = Counter(index for indices in overlaps for index in indices)
    extended_columns = list(columns)
    for cell, column_indices in zip(line, overlaps, strict=True):
        if not column_indices:
            extended_columns.append((cell.box.left, cell.box.right))
        elif len(column_indices) == 1 and cell_counts[column_indices[0]] == 1:
            left, right = columns[column_indices[0]]
            extended_columns[column_indices[0]] = (
                min(left, cell.box.left),
                max(right, cell.box.right),
            )
    return sorted(extended_columns)


def _group_into_tables(lines: list[LayoutLine]) -> Iterator[list[LayoutLine]]:
    """Yield runs of `lines` that share the same columns. Any other line forms its own run."""
    table: list[LayoutLine] = []
    columns: list[_Column] = []
    for line in lines:
        if table and not _is_table_continuation(table, columns, line):
            yield table
            table = []
            columns = []
        table.append(line)
        columns = _extend_columns(columns, line)
    if table:
        yield table


def _is_table_continuation(
    table: list[LayoutLine], columns: list[_Column], line: LayoutLine
) -> bool:
    if not 1 < len(columns) < _MAX_COLUMN_COUNT:
        return False
    previous_bbox = BoundingBox.from_boxes(cell.box for cell in table[-1])
    if line[0].box.top - previous_bbox.bottom > _MAX_ROW_GAP_RATIO * line[0].height:
        return False
    if len(line) == 1 and len(columns) > 2:
        # A single note line can occur between two rows, but two consecutive ones end the table.
        return len(table[-1]) > 1 or not _count_misaligned_cells(line, columns)
    if len(table) == 1 and len(columns) > len(line):
        # One header cell can span two cells of the next row.
        return all(len(_find_overlapping_columns(cell, columns)) <= 1 for cell in line)
    if (
        not any(_find_overlapping_columns(cell, columns) for cell in line)
        and len(table) > _MAX_HEADER_ROW_COUNT
    ):
        return False
    return _count_misaligned_cells(line, columns) <= (len(line) / 3 if len(line) > 2 else 0)


def _align_table(table: list[LayoutLine]) -> list[LayoutRow]:
    """Assign the cells of `table` to columns and return its rows."""
    if len(table) == 1:
        rows: list[LayoutRow] = [list(merge_into_cells(table[0], PROSE_GAP_RATIO))]
    else:
        columns: list[_Column] = []
        # The rows with the most cells determine the columns most reliably.
        for line in sorted(table, key=len, reverse=True):
            if len(line) > 1 or not _find_overlapping_columns(line[0], columns):
                columns = _extend_columns(columns, line)
        rows = [_align_row(line, columns) for line in table]
        rows = _merge_header_only_columns(rows, columns)
    text = " ".join(cell.text for line in table for cell in line)
    return [row[::-1] for row in rows] if is_right_to_left(text) else rows


def _split_spanning_cell(cell: Phrase, columns: list[_Column]) -> list[Phrase]:
    """Split a `cell` that spans several columns at the words that are flush with a column.

    This separates header cells that are only one space apart.
    """
    spanned_columns = [columns[index] for index in _find_overlapping_columns(cell, columns)]
    if len(spanned_columns) < 2:
        return [cell]
    for index, word in enumerate(cell.words[1:], start=1):
        is_flush_left = (
            abs(word.left - spanned_columns[1][0])
            < _ALIGNMENT_TOLERANCE_POINTS
            > abs(cell.box.left - spanned_columns[0][0])
        )
        is_after_column = 0 < word.left - spanned_columns[0][1] < CELL_GAP_RATIO * cell.height
        is_flush_right = (
            is_after_column
            and abs(cell.box.right - spanned_columns[-1][1]) < _ALIGNMENT_TOLERANCE_POINTS
        )
        if is_flush_left or is_flush_right:
            first_cell = Phrase(cell.words[:index], cell.box._replace(right=spanned_columns[0][1]))
            remainder = Phrase(cell.words[index:], cell.box._replace(left=word.left))
            return [first_cell, *_split_spanning_cell(remainder, columns)]
    return [cell]


def _align_row(line: LayoutLine, columns: list[_Column]) -> LayoutRow:
    row: LayoutRow = [None] * len(columns)
    for cell in (
        split_cell
        for original_cell in line
        for split_cell in _split_spanning_cell(original_cell, columns)
    ):
        column_indices = _find_overlapping_columns(cell, columns) or [len(columns) - 1]
        index = next(
            (candidate for candidate in column_indices if row[candidate] is None), column_indices[0]
        )
        if (existing_cell := row[index]) is not None:
            cell = Phrase(
                existing_cell.words + cell.words,
                BoundingBox.from_boxes([existing_cell.box, cell.box]),
            )
        row[index] = cell
    return row


def _merge_header_only_columns(rows: list[LayoutRow], columns: list[_Column]) -> list[LayoutRow]:
    """Merge each column that has only header cells into the nearest adjacent body column.

    A centered header does not always overlap the left- or right-aligned numbers of its column.
    """
    filled_rows = [
        [row_index for row_index, row in enumerate(rows) if row[index]]
        for index in range(len(columns))
    ]
    for index, (left, right) in enumerate(columns):
        if (
            not 0 < len(filled_rows[index]) <= _MAX_HEADER_ROW_COUNT
            or filled_rows[index][-1] >= _MAX_HEADER_ROW_COUNT
        ):
            continue
        neighbors = [
            neighbor for neighbor in (index - 1, index + 1) if 0 <= neighbor < len(columns)
        ]
        body_neighbors = [
            neighbor
            for neighbor in neighbors
            if filled_rows[neighbor] and filled_rows[neighbor][0] > filled_rows[index][-1]
        ]
        gaps = {
            neighbor: max(columns[neighbor][0] - right, left - columns[neighbor][1])
            for neighbor in body_neighbors
        }
        if gaps:
            nearest = min(gaps, key=gaps.__getitem__)
            for header_row_index in filled_rows[index]:
                rows[header_row_index][nearest] = rows[header_row_index][index]
            filled_rows[nearest] = filled_rows[index] + filled_rows[nearest]
            filled_rows[index] = []
    return [
        [cell for cell, row_indices in zip(row, filled_rows, strict=True) if row_indices]
        for row in rows
    ]
