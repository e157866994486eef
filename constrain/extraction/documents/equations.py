"""Linear text formatting of Word and PowerPoint equations (OMML)."""

from typing import Any

from constrain.extraction.documents import text_formatting
from constrain.extraction.documents.office_package import get_attribute, get_local_name

_CONTAINER_TAGS = (
    "oMathPara",
    "oMath",
    "r",
    "e",
    "num",
    "den",
    "sup",
    "sub",
    "deg",
    "func",
    "fName",
    "box",
)


def format_equation(element: Any, skipped_parts: list[str]) -> str:
    """Return `element` as one line of text. An unsupported layout is added to `skipped_parts`."""

    def format_child(child_tag: str) -> str:
        return "".join(
            format_equation(child, skipped_parts) for child in element.iterfind(f"{{*}}{child_tag}")
        )

    def format_operand(child_tag: str) -> str:
        return (
            format_child(child_tag)
            if format_child(child_tag).replace(".", "").isalnum()
            else f"({format_child(child_tag)})"
        )

    match get_local_name(element):
        case "t":
            return str(element.text or "")
        case "f":
            return f" {format_operand('num')}/{format_operand('den')} "
        case "sSup" | "sSub" | "sSubSup":
            numeric_exponent = (
                format_child("sup") if format_child("sup").lstrip("+-−").isdecimal() else ""
            )
            superscript = text_formatting.to_superscript(numeric_exponent) or (
                format_child("sup") and f"^{format_operand('sup')}"
            )
            return (
                format_child("e")
                + (format_child("sub") and f"_{format_operand('sub')}")
                + superscript
            )
        case "rad":
            return f" {text_formatting.to_superscript(format_child('deg'))}√{format_operand('e')} "
        case "d":
            opening, closing = (
                get_attribute(element.find(f"{{*}}dPr/{{*}}{side}Chr")) for side in ("beg", "end")
            )
            operands = ", ".join(
                format_equation(child, skipped_parts) for child in element.iterfind("{*}e")
            )
            opening = "(" if opening is None else opening
            return opening + operands + (")" if closing is None else closing)
        case tag if tag.endswith("Pr"):
            return ""
        case tag if tag in _CONTAINER_TAGS:
            return "".join(format_equation(child, skipped_parts) for child in element)
    skipped_parts.append("the layout of an equation was not read")
    return " ".join(format_equation(child, skipped_parts) for child in element)
