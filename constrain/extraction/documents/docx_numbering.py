"""Automatic numbering of clauses and list items in DOCX files."""

import re
from collections import defaultdict
from typing import Any

from constrain.extraction.documents.office_package import get_attribute

_ROMAN_NUMERALS = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN_NUMERALS |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_ALPHABETIC_NUMBER_LIMIT = 4000


def _find_element(element: Any, path: str) -> Any:
    wildcard_path = "/".join(f"{{*}}{tag}" for tag in path.split("/"))
    return None if element is None else element.find(wildcard_path)


def get_property_value(element: Any, path: str) -> str | None:
    """Return the `val` attribute of the descendant at `path`, such as "pPr/pStyle", or None."""
    return get_attribute(_find_element(element, path))


def _index_by_attribute(root: Any, tag: str, attribute_name: str) -> dict[str | None, Any]:
    elements = () if root is None else root.iterfind(f"{{*}}{tag}")
    return {get_attribute(element, attribute_name): element for element in elements}


def format_list_number(number: int, number_format: str) -> str:
    """Format `number` in a Word `number_format`, such as "decimal" or "upperRoman"."""
    text = f"{number:02}" if number_format == "decimalZero" else str(number)
    if number_format.endswith("Letter") and 0 < number < _ALPHABETIC_NUMBER_LIMIT:
        text = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)
    elif number_format.endswith("Roman") and 0 < number < _ALPHABETIC_NUMBER_LIMIT:
        text = ""
        for numeral, numeral_value in _ROMAN_NUMERALS.items():
            repeat_count, number = divmod(number, numeral_value)
            text += numeral * repeat_count
    return text.upper() if number_format.startswith("upper") else text


class DocxNumbering:
    """The list counters and the style inheritance of one document."""

    def __init__(self, numbering_root: Any, styles_root: Any) -> None:
        self._lists = _index_by_attribute(numbering_root, "num", "numId")
        self._definitions = _index_by_attribute(numbering_root, "abstractNum", "abstractNumId")
        self._styles = _index_by_attribute(styles_root, "style", "styleId")
        self._counters: dict[str | None, dict[int, int]] = defaultdict(dict)
        self._restarted_levels: set[tuple[str | None, int]] = set()

    def resolve_property_value(
        self, element: Any, style_path: str, property_path: str
    ) -> str | None:
        return get_attribute(self.resolve_property_element(element, style_path, property_path))

    def resolve_property_element(self, element: Any, style_path: str, property_path: str) -> Any:
        """Return a property of a paragraph or run, falling back to its chain of styles."""
        style_id = get_property_value(element, style_path)
        visited_style_ids: set[str | None] = set()
        while (
            property_element := _find_element(element, property_path)
        ) is None and style_id not in (None, *visited_style_ids):
            visited_style_ids.add(style_id)
            element = self._styles.get(style_id)
            style_id = get_property_value(element, "basedOn")
        return property_element

    def generate_next_label(self, paragraph: Any) -> str:
        """Return the list label of `paragraph`, or "", and advance the counters.

        Call this method once per paragraph, in document order.
        """
        list_id = self.resolve_property_value(paragraph, "pPr/pStyle", "pPr/numPr/numId")
        if list_id is None or list_id not in self._lists:
            return ""
        depth = int(self.resolve_property_value(paragraph, "pPr/pStyle", "pPr/numPr/ilvl") or 0)
        definition_id = get_property_value(self._lists[list_id], "abstractNumId")
        levels = _index_by_attribute(self._definitions.get(definition_id), "lvl", "ilvl")
        overrides = _index_by_attribute(self._lists[list_id], "lvlOverride", "ilvl")
        for override in overrides.values():
            levels |= _index_by_attribute(override, "lvl", "ilvl")

        def get_start_value(level: int) -> int:
            return int(get_property_value(levels.get(str(level)), "start") or 1)

        counters = self._counters[definition_id]
        for skipped_level in range(depth):
            counters.setdefault(skipped_level, get_start_value(skipped_level))
        counters[depth] = counters.get(depth, get_start_value(depth) - 1) + 1
        restart_value = get_property_value(overrides.get(str(depth)), "startOverride")
        if restart_value is not None and (list_id, depth) not in self._restarted_levels:
            self._restarted_levels.add((list_id, depth))
            counters[depth] = int(restart_value)
        for deeper_level in [level for level in counters if level > depth]:
            del counters[deeper_level]

        def format_placeholder(match: re.Match[str]) -> str:
            level = int(match[1]) - 1
            number_format = get_property_value(levels.get(str(level)), "numFmt") or ""
            return format_list_number(counters.get(level, get_start_value(level)), number_format)

        if get_property_value(levels.get(str(depth)), "numFmt") == "bullet":
            return "• "
        return (
            re.sub(
                r"%(\d)",
                format_placeholder,
                get_property_value(levels.get(str(depth)), "lvlText") or "",
            )
            + " "
        )
