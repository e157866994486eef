"""HTML reader that returns the text that a browser would display."""

import base64
import re
from collections.abc import Callable, Iterator
from typing import Any

from selectolax.lexbor import LexborHTMLParser

from constrain.extraction.documents import text_decoding, text_formatting
from constrain.extraction.documents.document import Document, join_documents
from constrain.extraction.documents.text_formatting import TableCell

_HIDDEN_TAGS = {"head", "script", "style", "template", "datalist", "del", "-comment"}
_PARAGRAPH_TAGS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "table", "pre", "blockquote"}
_BLOCK_TAGS = {
    *("div", "li", "ul", "ol", "dl", "dt", "dd", "tr", "td", "th", "caption", "address", "hr"),
    *("section", "article", "header", "footer", "main", "nav", "aside", "form", "fieldset"),
    *("legend", "figure", "figcaption", "details", "summary", "center"),
}
_EXTERNAL_CONTENT_TAGS = ("iframe", "frame", "object", "embed")
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_SUPERSCRIPT_STYLE = re.compile(r"vertical-align\s*:\s*super", re.IGNORECASE)
_IGNORED_INPUT_TYPES = ("hidden", "password", "file", "image", "submit", "reset", "button")
_LINE_BREAK, _PARAGRAPH_BREAK = "\x01", "\x02"
"""Placeholders for breaks. Adjacent ones are collapsed into a single break."""
_LIST_LABEL_END = "\x03"
"""A placeholder that suppresses breaks between a list item's number and its text."""

type ImageReader = Callable[[str, bytes], str]


def decode_html(source_name: str, data: bytes, encoding: str | None) -> str:
    """Decode `data` with `encoding`, or else with the declared or the detected encoding.

    For UTF and Windows-1252, detection takes precedence over the declaration, because a page that
    is saved in a new encoding retains its old declaration.
    """
    declaration = re.search(rb"""(?i)(?:charset|encoding)\s*=\s*["']?([\w-]+)""", data[:4096])
    declared_encoding = text_decoding.lookup_encoding(
        declaration[1].decode() if declaration else None
    )
    is_detectable = (declared_encoding or "").startswith(("utf", "cp1252"))
    return text_decoding.decode_text(
        source_name, data, encoding or (None if is_detectable else declared_encoding)
    )


def read_html(html: str, read_image: ImageReader) -> Document:
    """Return the visible text of `html`, then the text that `read_image` finds in its images."""
    reader = _HtmlReader(read_image)
    page = LexborHTMLParser(re.sub(f"[{_LINE_BREAK}{_PARAGRAPH_BREAK}]", " ", html))
    visible_text = reader.extract_text(page.root)
    if not visible_text and not any(reader.image_texts) and page.css_first("img, script"):
        reader.skipped_parts.append(
            "the page has no text; all of its content comes from images or scripts"
        )
    return join_documents([Document(visible_text, reader.skipped_parts), *reader.image_texts])


def _get_integer_attribute(node: Any, attribute: str) -> int:
    """Return `attribute` as an integer, or 1 if it is missing or invalid."""
    value = (node.attributes.get(attribute) or "").strip()
    return int(value) if value.isdecimal() and len(value) < 9 else 1


def _is_visible(node: Any) -> bool:
    if node.tag in _HIDDEN_TAGS or not node.is_element_node:
        return False
    attributes = node.attributes
    return "hidden" not in attributes and not _HIDDEN_STYLE.search(attributes.get("style") or "")


def _find_visible_children(node: Any, *tags: str) -> list[Any]:
    return [child for child in node.iter() if child.tag in tags and _is_visible(child)]


class _HtmlReader:
    def __init__(self, read_image: ImageReader) -> None:
        self._read_image = read_image
        self.skipped_parts: list[str] = []
        self.image_texts: list[str] = []

    def extract_text(self, root: Any) -> str:
        fragments = []
        # Use an explicit stack, because unclosed tags can nest beyond the recursion limit.
        stack = list(root.iter(include_text=True))[::-1]
        while stack:
            node = stack.pop()
            if isinstance(node, str):
                fragments.append(node)
            elif node.is_text_node:
                fragments.append(re.sub(r"\s+", " ", node.text_content))
            elif _is_visible(node):
                stack += reversed(list(self._expand_node(node)))
        break_pattern = re.compile(
            f"[{_LINE_BREAK}{_PARAGRAPH_BREAK}][{_LINE_BREAK}{_PARAGRAPH_BREAK} ]*"
        )
        text = re.sub(
            f"{_LIST_LABEL_END}[{_LINE_BREAK}{_PARAGRAPH_BREAK} ]*", "", "".join(fragments)
        )
        visible_text = break_pattern.sub(
            lambda match: "\n\n" if _PARAGRAPH_BREAK in match[0] else "\n", text
        )
        return text_formatting.normalize_whitespace(visible_text)

    def _expand_node(self, node: Any) -> Iterator[Any]:
        """Yield the content of `node` as strings and unprocessed child nodes."""
        tag = node.tag
        boundary = (
            _PARAGRAPH_BREAK
            if tag in _PARAGRAPH_TAGS
            else _LINE_BREAK
            if tag in _BLOCK_TAGS
            else ""
        )
        yield boundary
        if (element_text := self._format_special_element(node)) is not None:
            yield element_text
        elif tag == "ol":
            item_number = _get_integer_attribute(node, "start")
            for child in node.iter(include_text=True):
                if child.tag == "li" and _is_visible(child):
                    yield from (
                        f"{_LINE_BREAK}{item_number}. {_LIST_LABEL_END}",
                        *child.iter(include_text=True),
                    )
                    item_number += 1
                else:
                    yield child
        else:
            yield from node.iter(include_text=True)
        yield boundary

    def _format_special_element(self, node: Any) -> str | None:
        """Return the text of an element that needs special formatting, or None for any other."""
        attributes = node.attributes
        match node.tag:
            case "br":
                return "\n"
            case "pre" | "textarea":
                return f" {node.text()} "
            case "s" | "strike":
                return f" (struck out: {node.text()}) "
            case "input":
                input_type = (attributes.get("type") or "").lower()
                if input_type in ("checkbox", "radio"):
                    return f" {text_formatting.format_checkbox('checked' in attributes)} "
                return (
                    ""
                    if input_type in _IGNORED_INPUT_TYPES
                    else f" {attributes.get('value') or ''} "
                )
            case "select":
                selected_options = node.css("option[selected]") or node.css("option")[:1]
                return f" {', '.join(option.text().strip() for option in selected_options)} "
            case "img":
                self._read_data_url_image(attributes.get("src") or "")
                return ""
            case "table":
                return self._format_table(node)
            case tag if tag in _EXTERNAL_CONTENT_TAGS:
                self.skipped_parts.append(f"the content of an <{tag}> was not read")
                return ""
            case tag if tag == "sup" or _SUPERSCRIPT_STYLE.search(attributes.get("style") or ""):
                return text_formatting.to_superscript(node.text())
        return None

    def _read_data_url_image(self, url: str) -> None:
        url_prefix, _, base64_data = url.partition(";base64,")
        if url_prefix.startswith("data:image/"):
            try:
                data = base64.b64decode(f"{base64_data}==")
            except ValueError:
                self.skipped_parts.append("an embedded image is damaged")
            else:
                self.image_texts.append(self._read_image("an embedded image", data))

    def _format_table(self, table: Any) -> str | None:
        """Return `table` as delimited lines, or None if it is only used for page layout."""
        row_groups = [
            row_group
            for tag in ("thead", "tbody", "tfoot")
            for row_group in _find_visible_children(table, tag)
        ]
        rows = [
            _find_visible_children(row, "td", "th")
            for row_group in row_groups
            for row in _find_visible_children(row_group, "tr")
        ]
        if all(len(row) < 2 for row in rows) or _has_nested_table(table):
            return None
        cells = (
            [
                TableCell(
                    self.extract_text(cell),
                    _get_integer_attribute(cell, "colspan"),
                    _get_integer_attribute(cell, "rowspan"),
                )
                for cell in row
            ]
            for row in rows
        )
        captions = map(self.extract_text, _find_visible_children(table, "caption"))
        return "\n".join([*captions, *text_formatting.format_table_lines(cells)])


def _has_nested_table(table: Any) -> bool:
    descendants = table.traverse()
    next(descendants)
    return any(node.tag == "table" for node in descendants)
