"""DOCX reader. The text is that of the document with all tracked changes accepted.

python-docx is not used, because it omits insertions, form fields and text boxes, and cannot open
Strict Open XML files.
"""

from collections.abc import Iterator
from typing import Any

from constrain.extraction.documents import text_formatting
from constrain.extraction.documents.document import Document, join_documents
from constrain.extraction.documents.docx_numbering import DocxNumbering, get_property_value
from constrain.extraction.documents.equations import format_equation
from constrain.extraction.documents.mail import EmbeddedContentReader
from constrain.extraction.documents.office_package import (
    OfficePackage,
    get_attribute,
    get_local_name,
)
from constrain.extraction.documents.text_formatting import TableCell

_CHARACTER_BY_TAG = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Property elements contain tab stop definitions, and a Fallback duplicates its text box.
_HIDDEN_TAGS = ("pPr", "rPr", "sdtPr", "del", "moveFrom", "Fallback")
_NON_TEXT_TAGS = (
    "instrText",
    "delText",
    "delInstrText",
    "posOffset",
    "align",
    "pctWidth",
    "pctHeight",
)
_CHECKBOX_STATE_BY_SYMBOL = {"F0FE": True, "F0FD": True, "F078": True, "F0A8": False, "F06F": False}
_FALSE_VALUES = ("0", "false", "off")


def read_docx(data: bytes, main_part: str, embedded_reader: EmbeddedContentReader) -> Document:
    return _DocxReader(OfficePackage(data), main_part).read_document(embedded_reader)


def _is_property_enabled(element: Any) -> bool:
    return element is not None and get_attribute(element) not in _FALSE_VALUES


def _iterate_wrapped_children(element: Any, tag: str) -> Iterator[Any]:
    """Yield the children named `tag`, including those inside wrappers such as content controls."""
    for child in element:
        if get_local_name(child) == tag:
            yield child
        elif get_local_name(child) not in _HIDDEN_TAGS:
            yield from _iterate_wrapped_children(child, tag)


class _DocxReader:
    def __init__(self, package: OfficePackage, main_part: str) -> None:
        self._package = package
        self._main_part = main_part
        numbering_root, styles_root = (
            next(map(package.parse_xml, self._find_related_parts(relationship_type)), None)
            for relationship_type in ("numbering", "styles")
        )
        self._numbering = DocxNumbering(numbering_root, styles_root)
        self._note_numbers: dict[tuple[str, str | None], int] = {}
        self._skipped_parts: list[str] = []

    def _find_related_parts(self, *relationship_types: str) -> list[str]:
        return list(self._package.find_related_parts(self._main_part, *relationship_types).values())

    def read_document(self, embedded_reader: EmbeddedContentReader) -> Document:
        """Return the headers, body, notes, footers, comments, image text and embedded files."""
        package = self._package

        def extract_related_texts(*relationship_types: str) -> list[str]:
            return list(
                dict.fromkeys(
                    self._extract_text(package.parse_xml(name))
                    for name in self._find_related_parts(*relationship_types)
                )
            )

        root = package.parse_xml(self._main_part)
        if root.find("{*}body") is None:
            raise ValueError("it has no body")
        parts = [
            *extract_related_texts("header"),
            self._extract_text(root),
            *extract_related_texts("footnotes", "endnotes", "footer"),
        ]
        parts += [
            f"Comments:\n{comments}" for comments in extract_related_texts("comments") if comments
        ]
        image_parent_parts = [
            self._main_part,
            *self._find_related_parts("header", "footer", "footnotes", "endnotes"),
        ]
        image_names = (
            name
            for part in image_parent_parts
            for name in package.find_related_parts(part, "image").values()
        )
        parts += [
            embedded_reader.read_image(name, package.read_part(name))
            for name in dict.fromkeys(image_names)
        ]
        parts += [
            embedded_reader.read_part(name, package.read_part(name))
            for name in self._find_related_parts("aFChunk", "package")
        ]
        return join_documents(
            [*parts, Document("", self._skipped_parts + package.describe_skipped_parts())]
        )

    def _extract_text(self, element: Any) -> str:
        return text_formatting.normalize_whitespace("".join(self._iterate_child_fragments(element)))

    def _iterate_child_fragments(self, element: Any) -> Iterator[str]:
        for child in element:
            if get_local_name(child) not in _HIDDEN_TAGS:
                yield from self._iterate_element_fragments(child, get_local_name(child))

    def _iterate_element_fragments(self, element: Any, tag: str) -> Iterator[str]:
        """Yield the text fragments of `element`, whose local name is `tag`."""
        match tag:
            case "t":
                yield element.text or ""
            case "p":
                is_deleted = element.find("{*}pPr/{*}rPr/{*}del") is not None
                yield "" if is_deleted else self._numbering.generate_next_label(element)
                yield from self._iterate_child_fragments(element)
                yield "\n"
            case "r":
                yield self._format_run(element)
            case "tbl":
                rows = (
                    row
                    for row in _iterate_wrapped_children(element, "tr")
                    if row.find("{*}trPr/{*}del") is None
                )
                yield (
                    "\n".join(text_formatting.format_table_lines(map(self._iterate_cells, rows)))
                    + "\n\n"
                )
            case "txbxContent":
                yield f"\n{self._extract_text(element)}\n"
            case "checkBox":
                state = element.find("{*}checked")
                yield text_formatting.format_checkbox(
                    _is_property_enabled(element.find("{*}default") if state is None else state)
                )
            case "ddList":
                entries = [get_attribute(entry) or "" for entry in element.iterfind("{*}listEntry")]
                selected_index = int(
                    get_property_value(element, "result")
                    or get_property_value(element, "default")
                    or 0
                )
                yield "".join(entries[selected_index : selected_index + 1])
            case "sym":
                is_checked = _CHECKBOX_STATE_BY_SYMBOL.get(
                    (get_attribute(element, "char") or "").upper()
                )
                if is_checked is None:
                    self._skipped_parts.append("a character of a symbol font was not read")
                yield " " if is_checked is None else text_formatting.format_checkbox(is_checked)
            case "footnoteReference" | "endnoteReference":
                note_key = (tag.removesuffix("Reference"), get_attribute(element, "id"))
                yield text_formatting.to_superscript(
                    str(self._note_numbers.setdefault(note_key, len(self._note_numbers) + 1))
                )
            case "footnote" | "endnote":
                note_number = self._note_numbers.get((tag, get_attribute(element, "id")), "")
                yield (
                    f"{text_formatting.to_superscript(str(note_number))} "
                    f"{self._extract_text(element)}\n"
                )
            case "sdt" if _is_property_enabled(element.find("{*}sdtPr/{*}showingPlcHdr")):
                # The content control contains only its placeholder text.
                yield ""
            case "oMath":
                yield format_equation(element, self._skipped_parts)
            case "textpath":
                # WordArt, for example in a watermark.
                yield f"\n{element.get('string', '')}\n"
            case _:
                if (element.text or "").strip() and not tag.startswith((*_NON_TEXT_TAGS, "pctPos")):
                    self._skipped_parts.append(f"an element of type {tag!r} was not read")
                yield from _CHARACTER_BY_TAG.get(tag) or self._iterate_child_fragments(element)

    def _format_run(self, run: Any) -> str:
        def has_property(name: str) -> bool:
            return _is_property_enabled(
                self._numbering.resolve_property_element(run, "rPr/rStyle", f"rPr/{name}")
            )

        vertical_alignment = self._numbering.resolve_property_value(
            run, "rPr/rStyle", "rPr/vertAlign"
        )
        text = "" if has_property("vanish") else "".join(self._iterate_child_fragments(run))
        return text_formatting.format_text_run(
            text,
            vertical_alignment == "superscript",
            has_property("strike") or has_property("dstrike"),
        )

    def _iterate_cells(self, row: Any) -> Iterator[TableCell]:
        if skipped_column_count := int(get_property_value(row, "trPr/gridBefore") or 0):
            yield TableCell("", skipped_column_count)
        for cell in _iterate_wrapped_children(row, "tc"):
            yield TableCell(
                self._extract_text(cell), int(get_property_value(cell, "tcPr/gridSpan") or 1)
            )
