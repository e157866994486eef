"""Record counts of a run and, if expected values are available, its accuracy."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from constrain.compiler.json_schema.outline import format_json
from constrain.utils.json_pointer import format_pointer


def _is_json_equal(left: Any, right: Any) -> bool:
    # Python has True == 1, but JSON distinguishes booleans from numbers.
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


@dataclass(frozen=True)
class Summary:
    """Record counts for an output after a run, including the records of previous runs."""

    rows: int
    """The total number of records."""
    ok: int
    """The number of records with the status `ok`."""
    doubtful: int
    """The number of records with the status `doubtful`."""
    empty: int
    """The number of records with the status `empty`."""
    error: int
    """The number of records with the status `error`."""
    overruled: int
    """The number of records with at least one entry in `overruled`."""
    ran: int
    """The number of rows that this run processed."""
    seconds: float
    """The duration of the extraction, excluding model loading."""
    accuracy: tuple[str, ...] = ()
    """If `expected` was passed, the lines of a report: each mismatch, and the accuracy by field."""
    cut: str | None = None
    """If `doubt_below` was calibrated on reviewed records, a report of the fields that it flags."""

    def __str__(self) -> str:
        counts = f"{self.ok} ok, {self.doubtful} doubtful, {self.empty} empty, {self.error} error"
        suffix = f"; {self.overruled} with an overruled value" if self.overruled else ""
        return f"{self.rows} rows: {counts}{suffix}"


class RunStatistics:
    """Accumulator for the counts and the accuracy report of a `Summary`."""

    def __init__(self) -> None:
        self.status_counts: Counter[str] = Counter()
        self._masked_record_count = 0
        self._compared_counts: Counter[str] = Counter()
        self._correct_counts: Counter[str] = Counter()
        self._mismatch_lines: list[str] = []
        self._compared_record_count = self._correct_record_count = 0
        # Histograms of the confidences of correct (True) and incorrect (False) fields.
        self._confidences: dict[bool, Counter[float]] = {True: Counter(), False: Counter()}

    def add_record(self, record: dict[str, Any], expected_value: Any) -> None:
        """Count `record`, and compare it by field with `expected_value` unless that is None."""
        self.status_counts[record["status"]] += 1
        if record.get("overruled"):
            self._masked_record_count += 1
        if expected_value is None:
            return
        value = record["value"]
        has_value = record["status"] in ("ok", "doubtful")
        if isinstance(expected_value, dict):
            actual_fields = value if isinstance(value, dict) else {}
            pairs = {
                name: (actual_fields.get(name), expected)
                for name, expected in expected_value.items()
            }
        else:
            pairs = {"": (value, expected_value)}
        results = {name: has_value and _is_json_equal(*pair) for name, pair in pairs.items()}
        self._compared_record_count += 1
        self._correct_record_count += all(results.values())
        for name, is_correct in results.items():
            self._compared_counts[name] += 1
            self._correct_counts[name] += is_correct
            if not is_correct:
                actual_text = (
                    format_json(pairs[name][0]) if has_value else f"no value ({record['status']})"
                )
                location = f"{record['id']} {name}".strip()
                self._mismatch_lines.append(
                    f"  {location}: expected {format_json(pairs[name][1])}, got {actual_text}"
                )
            confidence = (record.get("confidence") or {}).get(format_pointer(name) if name else "")
            if confidence is not None:
                self._confidences[is_correct][confidence] += 1

    def create_summary(self, processed_row_count: int, elapsed_seconds: float) -> Summary:
        return Summary(
            rows=self.status_counts.total(),
            ok=self.status_counts["ok"],
            doubtful=self.status_counts["doubtful"],
            empty=self.status_counts["empty"],
            error=self.status_counts["error"],
            overruled=self._masked_record_count,
            ran=processed_row_count,
            seconds=elapsed_seconds,
            accuracy=tuple(self._format_accuracy_report()),
        )

    def _format_accuracy_report(self) -> Iterator[str]:
        if not self._compared_counts:
            return
        rows = [
            (name or "(value)", self._correct_counts[name], compared_count)
            for name, compared_count in self._compared_counts.items()
        ]
        rows.append(("all fields", self._correct_counts.total(), self._compared_counts.total()))
        rows.append(("entire records", self._correct_record_count, self._compared_record_count))
        width = max(len(name) for name, _, _ in rows)
        if self._mismatch_lines:
            yield "mismatches:"
            yield from self._mismatch_lines
        yield "accuracy by field:"
        for name, correct_count, compared_count in rows:
            yield (
                f"  {name:{width}}  {correct_count / compared_count:6.1%}  "
                f"{correct_count} of {compared_count}"
            )
        for is_correct, histogram in self._confidences.items():
            if total := histogram.total():
                mean = sum(confidence * count for confidence, count in histogram.items()) / total
                low_fraction = (
                    sum(count for confidence, count in histogram.items() if confidence < 0.8)
                    / total
                )
                label = "correct" if is_correct else "incorrect"
                yield f"confidence of {label} fields: mean {mean:.2f}, {low_fraction:.0%} below 0.8"
