"""pptx reader, including the DrawingML shapes that xlsx drawings also use."""

from collections.abc import Iterator
from typing import Any

from constrain.extraction.documents import text_formatting
from constrain.extraction.documents.document import Document, join_documents
from constrain.extraction.documents.equations import format_equation
from constrain.extraction.documents.mail import EmbeddedContentReader
from constrain.extraction.documents.office_package import (
    OfficePackage,
    get_attribute,
    get_local_name,
)
from constrain.extraction.documents.text_formatting import TableCell

_PRESENTATION_PART = "ppt/presentation.xml"


def read_pptx(data: bytes, embedded_reader: EmbeddedContentReader) -> Document:
    """Return the text of all slides with their notes and comments, separated by form feeds."""
    package = OfficePackage(data)
    slide_parts = package.find_related_parts(_PRESENTATION_PART, "slide")
    visited_templates: set[str] = set()
    pages = []
    for slide_reference in package.parse_xml(_PRESENTATION_PART).iterfind("{*}sldIdLst/{*}sldId"):
        slide = next(
            slide_parts[attribute_value]
            for attribute_value in slide_reference.attrib.values()
            if attribute_value in slide_parts
        )
        parts = [read_shapes(package, slide, embedded_reader)]
        for part_name in package.find_related_parts(slide, "notesSlide").values():
            parts.append(read_shapes(package, part_name, embedded_reader))
        for part_name in package.find_related_parts(slide, "comments").values():
            comment_elements = package.parse_xml(part_name).iter("{*}text", "{*}t")
            parts.append(
                Document(
                    " ".join(["Comments:", *(element.text or "" for element in comment_elements)])
                )
            )
        # A layout or master is identical on all of its slides, so it is read only once.
        for layout in package.find_related_parts(slide, "slideLayout").values():
            for part_name in {
                layout,
                *package.find_related_parts(layout, "slideMaster").values(),
            } - visited_templates:
                visited_templates.add(part_name)
                parts.append(
                    read_shapes(package, part_name, embedded_reader, skip_placeholders=True)
                )
        pages.append(join_documents(parts, "\n"))
    skipped_parts = package.describe_skipped_parts("slideLayout", "slideMaster", "slide")
    return join_documents([*pages, Document("", skipped_parts)], "\n\f")


def read_shapes(
    package: OfficePackage,
    part_name: str,
    embedded_reader: EmbeddedContentReader,
    skip_placeholders: bool = False,
) -> Document:
    """Return the text of the shapes and images in `part_name`.

    Set `skip_placeholders` for layouts and masters, whose placeholders contain only prompts such as
    "Click to add a title".
    """
    skipped_parts: list[str] = []
    texts = list(
        _iterate_shape_texts(package.parse_xml(part_name), skip_placeholders, skipped_parts)
    )
    image_names = package.find_related_parts(part_name, "image").values()
    image_texts = [
        embedded_reader.read_image(name, package.read_part(name)) for name in image_names
    ]
    return join_documents([*texts, *image_texts, Document("", skipped_parts)], "\n")


def _get_shape_position(shape: Any) -> tuple[int, ...]:
    """Return the (y, x) offset of `shape`, which sorts shapes in reading order."""
    offset = shape.find(".//{*}off")
    return (0, 0) if offset is None else (int(offset.get("y", 0)), int(offset.get("x", 0)))


def _iterate_shape_texts(
    parent: Any, skip_placeholders: bool, skipped_parts: list[str]
) -> Iterator[str]:
    for element in sorted(parent, key=_get_shape_position):
        match get_local_name(element):
            case "Fallback":
                continue
            case "sp" if skip_placeholders and element.find(".//{*}ph") is not None:
                continue
            case "txBody":
                yield _format_text_body(element, skipped_parts)
            case "tbl":
                rows = (row.iterfind("{*}tc") for row in element.iterfind("{*}tr"))
                yield from text_formatting.format_table_lines(
                    [TableCell(_format_text_body(cell, skipped_parts)) for cell in row]
                    for row in rows
                )
            case _:
                yield from _iterate_shape_texts(element, skip_placeholders, skipped_parts)


def _format_text_body(body: Any, skipped_parts: list[str]) -> str:
    lines = []
    item_number = 0
    for paragraph in body.iterfind(".//{*}p"):
        numbering = paragraph.find("{*}pPr/{*}buAutoNum")
        item_number = (
            0 if numbering is None else max(item_number + 1, int(numbering.get("startAt", 1)))
        )
        has_arabic_numbering = item_number and numbering.get("type", "").startswith("arabic")
        paragraph_text = "".join(_format_run(run, skipped_parts) for run in paragraph)
        lines.append(
            f"{item_number}. {paragraph_text}"
            if has_arabic_numbering and paragraph_text
            else paragraph_text
        )
    return text_formatting.normalize_whitespace("\n".join(lines))


def _format_run(element: Any, skipped_parts: list[str]) -> str:
    match get_local_name(element):
        case "br":
            return "\n"
        case "m":
            return "".join(format_equation(equation, skipped_parts) for equation in element)
        case "fld" if element.get("type") == "slidenum":
            return ""
        case "r" | "fld":
            run_properties = element.find("{*}rPr")
            is_superscript = (get_attribute(run_properties, "baseline") or "0")[0] not in "0-"
            is_strikethrough = get_attribute(run_properties, "strike") not in (None, "noStrike")
            return text_formatting.format_text_run(
                element.findtext("{*}t") or "", is_superscript, is_strikethrough
            )
    if element.find(".//{*}t") is not None:
        skipped_parts.append(f"an element of type {get_local_name(element)!r} was not read")
    return ""
