"""Bookkeeping for a KV cache whose slots share one pool of cells."""

import heapq
from collections.abc import Sequence


class CellTable:
    """Maps each slot's tokens to reference-counted cells. A copied prefix shares its cells."""

    def __init__(self, slot_count: int) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(slot_count)]
        self.cells: list[list[int]] = [[] for _ in range(slot_count)]
        self._reference_counts: list[int] = []
        self._free_cell_heap: list[int] = []

    @property
    def allocated_cell_count(self) -> int:
        """The highest cell index ever used, plus one."""
        return len(self._reference_counts)

    @property
    def used_cell_count(self) -> int:
        return len(self._reference_counts) - len(self._free_cell_heap)

    def append_tokens(self, slot: int, tokens: Sequence[int]) -> None:
        self.tokens[slot] += tokens
        self.cells[slot] += [self._allocate_cell() for _ in tokens]

    def _allocate_cell(self) -> int:
        """Return the lowest free cell, extending the pool if none is free."""
        if not self._free_cell_heap:
            self._reference_counts.append(1)
            return len(self._reference_counts) - 1
        cell = heapq.heappop(self._free_cell_heap)
        self._reference_counts[cell] = 1
        return cell

    def truncate_slot(self, slot: int, length: int) -> None:
        for cell in self.cells[slot][length:]:
            self._reference_counts[cell] -= 1
            if not self._reference_counts[cell]:
                heapq.heappush(self._free_cell_heap, cell)
        del self.tokens[slot][length:]
        del self.cells[slot][length:]

    def copy_prefix(self, source_slot: int, target_slot: int, length: int) -> None:
        self.tokens[target_slot] = self.tokens[source_slot][:length]
        self.cells[target_slot] = self.cells[source_slot][:length]
        for cell in self.cells[target_slot]:
            self._reference_counts[cell] += 1


class PooledSession:
    """A base class with the `Session` members that a `CellTable` determines."""

    def __init__(self, slot_count: int, cell_count: float) -> None:
        self.slots = slot_count
        self._cell_count = cell_count
        self._table = CellTable(slot_count)

    @property
    def free_cells(self) -> float:
        return self._cell_count - self._table.used_cell_count

    def tokens(self, slot: int) -> Sequence[int]:
        return self._table.tokens[slot]
