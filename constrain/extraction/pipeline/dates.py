"""Parsing of dates, times and durations in natural-language text.

The parsing libraries are imported on first use, because they take about a second to load.
"""

import datetime
import functools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Literal, NamedTuple

DateOrder = Literal["DMY", "MDY", "YMD"]

_TEXT_CACHE_SIZE = 4
_MAX_TWO_DIGIT_YEARS_AHEAD = 20
"""A two-digit year resolves to at most this many years in the future. A larger value suits due
dates, and a smaller one dates of birth."""
_MAX_GREGORIAN_YEARS_AHEAD = 200
"""A year further in the future is assumed to belong to another calendar era."""
_NUMERIC_DATE = re.compile(
    r"(?<![\d./-])(\d{1,4})([./ -]) ?(\d{1,2})\2 ?(\d{4}|\d\d?)(?!\d|[./-]\d)"
)
_MONTH_NAME_DATE = re.compile(
    r"(?=\b((?:\d\d?\w{0,2}\W{1,2}(?:\w\w )?[^\W\d]{3,}|[^\W\d]{3,}\W{1,2}\d\d?\w{0,2})"
    r"\W{1,2}(?:\w\w )?\d{4})\b)"
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TIME_SUFFIX = re.compile(r"(:\d\d)*( ?[ap]\.?m\b\.?)?", re.IGNORECASE)
_TIME_OF_DAY = re.compile(r"\d[:h]\d\d|\d ?[ap]\.?m\b|noon|midnight", re.IGNORECASE)


class TemporalParseResult(NamedTuple):
    value: str | None
    """The value in ISO 8601, or None if the text is ambiguous."""
    warnings: tuple[str, ...] = ()


@functools.cache
def _get_date_parser(order: str, requires_date: bool) -> Any:
    from dateparser.date import DateDataParser

    settings: Any = {
        "DATE_ORDER": order,
        "PARSERS": ["absolute-time"],
        "STRICT_PARSING": requires_date,
    }
    return DateDataParser(settings=settings)


def _infer_order_from_digits(date_match: re.Match[str]) -> str | None:
    """Return the date order that the numbers in `date_match` imply, or None if ambiguous."""
    first = int(date_match[1])
    second = int(date_match[3])
    if len(date_match[1]) > 2:
        return "YMD"
    if 31 >= first > 12 >= second:
        return "DMY"
    return "MDY" if 31 >= second > 12 >= first else None


def _get_date_style(date_match: re.Match[str]) -> tuple[str, int]:
    """Return the separator and the length of the last component of `date_match`."""
    return date_match[2], len(date_match[4])


# Cached, because every chunk of a long text queries the entire text.
@functools.lru_cache(_TEXT_CACHE_SIZE)
def _collect_date_orders(text: str) -> set[tuple[tuple[str, int], str | None]]:
    return {
        (_get_date_style(date_match), _infer_order_from_digits(date_match))
        for date_match in _NUMERIC_DATE.finditer(text)
    }


def _resolve_date_order(
    source_text: str, document_text: str, date_order: DateOrder | None
) -> str | None:
    """Return the order of `source_text` from its digits, `date_order` or other dates, or None."""
    numeric_match = _NUMERIC_DATE.search(source_text)
    if numeric_match is None:
        # The month is a name, so only a two-digit year can be confused with the day.
        return "YMD" if date_order == "YMD" or re.match(r"\d{4}", source_text) else "DMY"
    if date_order == "YMD" and len(numeric_match[4]) <= 2:
        return "YMD"
    if implied_order := _infer_order_from_digits(numeric_match):
        return implied_order
    if date_order in ("DMY", "MDY"):
        return date_order
    if int(numeric_match[1]) == int(numeric_match[3]):
        return "DMY"
    # Digits in a different style can be an identifier, or a date from a different author.
    matching_orders = [
        order
        for order in ("DMY", "MDY")
        if (_get_date_style(numeric_match), order) in _collect_date_orders(document_text)
    ]
    return matching_orders[0] if len(matching_orders) == 1 else None


def get_time_suffix(text: str, start: int, end: int) -> str:
    """Return the remainder of the time at `text[start:end]`, such as " pm" after "7:45"."""
    match = _TIME_SUFFIX.match(text, end)
    return match[0] if match and text[start:end][-1:].isdigit() else ""


def find_source_date(text: str, iso_text: str) -> str | None:
    """Replace the date at the start of `iso_text` with its representation in `text`.

    Returns None if `iso_text` does not start with a date, or if `text` does not contain that date.
    """
    date_match = _ISO_DATE.match(iso_text)
    if date_match is None:
        return None
    source_text = next(_iterate_date_mentions(text, date_match[0]), None)
    return source_text and f"{source_text} {iso_text[date_match.end() :].removeprefix('T')}".strip()


def _iterate_date_mentions(text: str, iso_date: str) -> Iterator[str]:
    year, month, day = map(int, iso_date.split("-"))
    for numeric_match in _NUMERIC_DATE.finditer(text):
        first, second, last = (int(numeric_match[group]) for group in (1, 3, 4))
        is_year_last = last in (year, year % 100) and {first, second} == {day, month}
        if is_year_last or (first, second, last) == (year, month, day):
            yield numeric_match[0]
    for date_text in _MONTH_NAME_DATE.findall(text):
        if list(map(int, re.findall(r"\d+", date_text))) == [day, year]:
            parsed_date = (
                _get_date_parser("DMY", requires_date=True).get_date_data(date_text).date_obj
            )
            if parsed_date is not None and parsed_date.month == month:
                yield date_text


def parse_temporal_value(
    source_text: str, document_text: str, date_order: DateOrder | None, formats: set[str]
) -> TemporalParseResult | None:
    """Parse `source_text` as a date, time or duration in one of the field's `formats`.

    `date_order` and the other dates in `document_text` resolve an ambiguous order of day and month.
    Returns None if no parser accepts the text.
    """
    if formats == {"duration"}:
        duration = _parse_duration(source_text)
        return None if duration is None else TemporalParseResult(duration)
    if formats <= {"time", "time-local"}:
        time = _parse_time(source_text)
        return None if time is None else _format_with_time_zone(time, formats, ())

    order = _resolve_date_order(source_text, document_text, date_order)
    if order is None:
        warning = (
            f"{source_text!r} has an ambiguous order of day and month, and no other date in the "
            "text "
            "resolves it; pass date_order='DMY' or 'MDY' (--date-order)"
        )
        return TemporalParseResult(None, (warning,))
    if not any(map(str.isdigit, source_text)):
        return None
    parsed_value = _get_date_parser(order, requires_date=True).get_date_data(source_text).date_obj
    current_year = datetime.date.today().year
    if parsed_value is None:
        return None
    if parsed_value.year > current_year + _MAX_GREGORIAN_YEARS_AHEAD and not _ISO_DATE.match(
        source_text
    ):
        return None

    warnings: tuple[str, ...] = ()
    if f"{parsed_value.year:04}" not in source_text and not re.search(
        r"(?<![+-])\d{4}", source_text
    ):
        if parsed_value.year > current_year + _MAX_TWO_DIGIT_YEARS_AHEAD:
            parsed_value = parsed_value.replace(year=parsed_value.year - 100)
        if not re.search(rf"\b{parsed_value.year}\b", document_text):
            warnings += (f"{source_text!r} does not specify the century",)
    if formats == {"date"}:
        return TemporalParseResult(parsed_value.date().isoformat(), warnings)
    if not _TIME_OF_DAY.search(source_text) and parsed_value.time() == datetime.time():
        warnings += (f"{source_text!r} has no time of day, so midnight is assumed",)
    return _format_with_time_zone(parsed_value, formats, warnings)


def _format_with_time_zone(
    parsed_value: datetime.datetime | datetime.time, formats: set[str], warnings: tuple[str, ...]
) -> TemporalParseResult:
    """Format `parsed_value` in ISO 8601, adding or removing the time zone as `formats` require."""
    local_formats = {name for name in formats if name.endswith("-local")}
    if local_formats == formats:
        return TemporalParseResult(parsed_value.replace(tzinfo=None).isoformat(), warnings)
    if local_formats or parsed_value.tzinfo is not None:
        return TemporalParseResult(parsed_value.isoformat(), warnings)
    warning = "the field requires a time zone and the text has none, so UTC is assumed"
    return TemporalParseResult(f"{parsed_value.isoformat()}Z", (*warnings, warning))


def _parse_time(source_text: str) -> datetime.time | None:
    # dateparser would interpret 7.45 as a date.
    source_text = re.sub(r"^(\d{1,2})[.h](\d\d)(?![\d./-])", r"\1:\2", source_text)
    if not _TIME_OF_DAY.search(source_text):
        return None
    parsed_value = _get_date_parser("DMY", requires_date=False).get_date_data(source_text).date_obj
    if parsed_value is None:
        return None
    utc_offset = parsed_value.utcoffset()
    time_zone = None if utc_offset is None else datetime.timezone(utc_offset)
    return datetime.time(
        parsed_value.hour,
        parsed_value.minute,
        parsed_value.second,
        parsed_value.microsecond,
        time_zone,
    )


def _parse_duration(source_text: str) -> str | None:
    """Return `source_text` as an ISO 8601 duration, which keeps years, months and days distinct."""
    import pytimeparse2

    if re.fullmatch(r"-?P[0-9T][0-9.YMWDTHS]*[YMWDHS]", source_text):
        return source_text
    # "90" and "1:30" have no units.
    if re.fullmatch(r"[\d.,\s]*(:[\d.]*)?", source_text):
        return None
    duration: Any = pytimeparse2.parse(source_text, as_timedelta=True)
    if duration is None:
        return None
    seconds = duration.seconds + Decimal(duration.microseconds) / 1_000_000
    date_components = {"Y": duration.years, "M": duration.months, "D": duration.days}
    time_components = {"H": duration.hours, "M": duration.minutes, "S": seconds}
    if any(count < 0 for count in (*date_components.values(), *time_components.values())):
        return None
    date_part, time_part = (
        "".join(f"{float(count):.10g}{unit}" for unit, count in components.items() if count)
        for components in (date_components, time_components)
    )
    return f"P{date_part}T{time_part}" if time_part else f"P{date_part or '0D'}"
