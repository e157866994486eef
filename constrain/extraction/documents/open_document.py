"""OpenDocument reader. The text is that of the document with all tracked changes accepted."""

from collections.abc import Iterator
from typing import Any

from constrain.extraction.documents import text_formatting
from constrain.extraction.documents.document import Document, join_documents
from constrain.extraction.documents.docx_numbering import format_list_number
from constrain.extraction.documents.mail import EmbeddedContentReader
from constrain.extraction.documents.office_package import (
    OfficePackage,
    get_attribute,
    get_local_name,
)
from constrain.extraction.documents.text_formatting import TableCell

_CHARACTER_BY_TAG = {"s": " ", "tab": "\t", "line-break": "\n"}
_HIDDEN_TAGS = ("tracked-changes", "creator", "date", "title", "desc", "forms", "binary-data")
_UNSUPPORTED_TAG_DESCRIPTIONS = {
    "object": "an embedded object",
    "object-ole": "an embedded object",
    "control": "a form field",
}
_NUMBER_FORMATS = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_MAX_REPEAT_COUNT = 100
"""A limit is needed because a sheet's last cell or row can declare a million repetitions."""


def read_odt(data: bytes, embedded_reader: EmbeddedContentReader) -> Document:
    package = OfficePackage(data)
    content = package.parse_xml("content.xml")
    styles = (
        package.parse_xml("styles.xml") if "styles.xml" in package.list_part_names() else content
    )
    margin_reader = _OpenDocumentReader(styles)
    headers, footers = (
        dict.fromkeys(
            margin_reader.extract_text(element)
            for element in styles.iter()
            if get_local_name(element) in tags
        )
        for tags in (
            [f"{region}{page_suffix}" for page_suffix in ("", "-first", "-left")]
            for region in ("header", "footer")
        )
    )
    body_reader = _OpenDocumentReader(styles, content)
    parts = [*headers, body_reader.extract_text(content.find("{*}body")), *footers]
    for part_name in package.list_part_names():
        if part_name.startswith("Pictures/") and not part_name.endswith("/"):
            parts.append(embedded_reader.read_image(part_name, package.read_part(part_name)))
    return join_documents(
        [*parts, Document("", margin_reader.skipped_parts + body_reader.skipped_parts)]
    )


def _expand_repetitions(elements: Iterator[Any], count_attribute: str) -> Iterator[Any]:
    """Yield each of `elements` as often as its `count_attribute` specifies, up to a limit."""
    for element in elements:
        repeat_count = int(get_attribute(element, count_attribute) or 1)
        yield from [element] * (
            min(repeat_count, _MAX_REPEAT_COUNT)
            if len(element) or repeat_count < _MAX_REPEAT_COUNT
            else 1
        )


class _OpenDocumentReader:
    def __init__(self, *roots: Any) -> None:
        def index_by_name(tag: str) -> dict[str | None, Any]:
            return {
                get_attribute(element, "name"): element
                for root in roots
                for element in root.iter(f"{{*}}{tag}")
            }

        self._styles = index_by_name("style")
        self._list_styles = index_by_name("list-style")
        self._outline_style = next(iter(index_by_name("outline-style").values()), None)
        self._counters: dict[Any, list[int]] = {}
        self.skipped_parts: list[str] = []

    def extract_text(self, element: Any) -> str:
        return text_formatting.normalize_whitespace(self._format_content(element))

    def _format_content(self, element: Any) -> str:
        fragments = [self._format_text(element.text, element)]
        for child in element:
            fragments += [self._format_element(child), self._format_text(child.tail, element)]
        return "".join(fragments)

    def _resolve_text_property(self, element: Any, property_name: str) -> str:
        """Return a text property from the styles of `element` or its ancestors, or "" if unset."""
        for styled_element in (element, *element.iterancestors("{*}span", "{*}p", "{*}h")):
            style = self._styles.get(get_attribute(styled_element, "style-name") or "")
            visited_styles = []
            while style is not None and style not in visited_styles:
                if (
                    value := get_attribute(style.find("{*}text-properties"), property_name)
                ) is not None:
                    return value
                visited_styles.append(style)
                style = self._styles.get(get_attribute(style, "parent-style-name") or "")
        return ""

    def _format_text(self, text: str | None, element: Any) -> str:
        if not text or not text.strip():
            return " " if text else ""
        if self._resolve_text_property(element, "display") == "none":
            return ""
        position = self._resolve_text_property(element, "text-position")
        is_superscript = position.startswith("super") or position[:1] in tuple("123456789")
        is_strikethrough = self._resolve_text_property(element, "text-line-through-style") not in (
            "",
            "none",
        )
        return text_formatting.format_text_run(
            text.replace("\n", " "), is_superscript, is_strikethrough
        )

    def _format_element(self, element: Any) -> str:
        match get_local_name(element):
            case "p":
                return f"{self._format_content(element)}\n"
            case "h":
                depth = int(get_attribute(element, "outline-level") or 1)
                is_list_item = get_local_name(element.getparent()) == "list-item"
                label = (
                    "" if is_list_item else self._generate_next_label(self._outline_style, depth)
                )
                return f"{label}{self._format_content(element)}\n"
            case "list":
                return self._format_list(element)
            case "table" if element.find(".//{*}table-row") is not None:
                rows = (
                    row
                    for row in element.iter("{*}table-row")
                    if next(row.iterancestors("{*}table")) is element
                )
                cells = (
                    _expand_repetitions(iter(row), "number-columns-repeated")
                    for row in _expand_repetitions(rows, "number-rows-repeated")
                )
                lines = text_formatting.format_table_lines(
                    [TableCell(self.extract_text(cell)) for cell in row] for row in cells
                )
                return (
                    "\n".join(
                        line.rstrip("| ") if line.endswith("| | |") else line for line in lines
                    )
                    + "\n\n"
                )
            case "note-citation":
                return text_formatting.to_superscript(element.text or "")
            case "note-body" | "text-box" | "annotation":
                return f" ({self.extract_text(element)}) "
            case tag if tag in _UNSUPPORTED_TAG_DESCRIPTIONS:
                self.skipped_parts.append(f"{_UNSUPPORTED_TAG_DESCRIPTIONS[tag]} was not read")
                return ""
            case tag if tag in _HIDDEN_TAGS or tag.endswith(("-source", "-decls", "-initials")):
                return ""
        return _CHARACTER_BY_TAG.get(get_local_name(element)) or self._format_content(element)

    def _format_list(self, element: Any) -> str:
        enclosing_lists = [element, *element.iterancestors("{*}list")]
        style_names = (
            get_attribute(list_element, "style-name") for list_element in enclosing_lists
        )
        style = self._list_styles.get(next(filter(None, style_names), ""))
        is_continuation = get_attribute(element, "continue-numbering") == "true" or get_attribute(
            element, "continue-list"
        )
        if len(enclosing_lists) == 1 and not is_continuation:
            self._counters.pop(style, None)
        text = ""
        for item in element:
            has_content = (
                get_local_name(item) == "list-item"
                and len(item)
                and get_local_name(item[0]) != "list"
            )
            text += (
                self._generate_next_label(
                    style, len(enclosing_lists), get_attribute(item, "start-value")
                )
                if has_content
                else ""
            )
            text += self._format_content(item)
        return text

    def _generate_next_label(self, style: Any, depth: int, start_value: str | None = None) -> str:
        """Return the label of the next item at `depth` in the list `style`, and count the item."""
        levels = {
            int(get_attribute(level_style, "level") or 1): level_style
            for level_style in (() if style is None else style)
        }
        if depth not in levels or not get_attribute(levels[depth], "num-format"):
            return "• " if depth in levels and style is not self._outline_style else ""
        start_values = [
            int(get_attribute(levels.get(level), "start-value") or 1)
            for level in range(1, depth + 1)
        ]
        previous_counters = self._counters.get(style, [])
        counters = self._counters[style] = (
            previous_counters + start_values[len(previous_counters) :]
        )[:depth]
        counters[-1] = (
            int(start_value) if start_value else counters[-1] + (len(previous_counters) >= depth)
        )
        level_labels = [
            format_list_number(
                counter,
                _NUMBER_FORMATS.get(get_attribute(levels.get(level), "num-format") or "", ""),
            )
            for level, counter in enumerate(counters, start=1)
        ]
        label = ".".join(level_labels[-int(get_attribute(levels[depth], "display-levels") or 1) :])
        prefix, suffix = (
            get_attribute(levels[depth], f"num-{affix}") or "" for affix in ("prefix", "suffix")
        )
        return f"{prefix}{label}{suffix} "
