"""Reads grammar files, and detects their syntax: GBNF, BNF, EBNF, ABNF or Lark."""

import codecs
import re
from pathlib import Path
from typing import Literal

from constrain.errors import InvalidConstraint
from constrain.utils.limits import MAX_GRAMMAR_BYTES

_RULE_HEAD = re.compile(
    r"^[ \t]*(<[^<>\n]+>|[?!]?[\w.-]+(?:(?: +\w+)+(?=\s*=))?)\s*(::=|:=|=|:)", re.MULTILINE
)
_GBNF_LITERAL_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*+"|\[(?:[^\]\\]|\\.)*+\]|#.*')
_NON_GBNF_OPERATOR = re.compile(r"'|\(\*|/\*|\{(?![\s\d,]+\})|\s-\s")
_CODE_POINT = re.compile(r"^#x[0-9A-Fa-f]+\b|^\[.*#x[0-9A-Fa-f]+-#x|^\[\^?(#x[0-9A-Fa-f]+)+\]")
_QUOTED_OR_COMMENT = r""""[^"\n]*"|'[^'\n]*'|\(\*(?s:.){0,5000}?\*\)|/\*(?s:.){0,5000}?\*/"""
_ABNF_TOKEN = re.compile(
    rf"{_QUOTED_OR_COMMENT}|\[[^\]\s]+\]|//.*|"
    r"""(?P<operator>=/|%[xdb][0-9A-Fa-f]|\s/\s|(?<=[\s(\[])\d*\*\d*(?=[A-Za-z"(\[%]))"""
)
_MULTIWORD_RULE_NAME = re.compile(r"(?:^|;)\s*(\w+(?: +\w+)+)\s*=", re.MULTILINE)

type Syntax = Literal["gbnf", "bnf", "lark"]


def read_grammar_file(path: Path) -> str:
    """Return the text of the UTF-8 or UTF-16 file at `path`, with normalized line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(4 * MAX_GRAMMAR_BYTES + 4)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InvalidConstraint(f"cannot read the grammar {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidConstraint(f"{path} is not UTF-8 or UTF-16; save it as UTF-8") from None


def detect_syntax(text: str) -> Syntax:
    """Infer the syntax of `text` from its first rule head and from operators that GBNF lacks."""
    head_match = _RULE_HEAD.search(re.sub(r"\(\*(?s:.){0,5000}?\*\)", "", text))
    if head_match is None:
        raise InvalidConstraint(
            'the grammar has no rule; define one, such as root ::= "yes" | "no"', line=1
        )
    if head_match[2] == ":":
        return "lark"
    if head_match[2] != "::=" or head_match[1].startswith("<"):
        return "bnf"
    has_code_point = any(
        _CODE_POINT.search(match[0]) for match in _GBNF_LITERAL_OR_COMMENT.finditer(text)
    )
    return (
        "bnf"
        if has_code_point or _NON_GBNF_OPERATOR.search(_GBNF_LITERAL_OR_COMMENT.sub('""', text))
        else "gbnf"
    )


def reject_abnf(text: str) -> None:
    """Raise `InvalidConstraint` if `text` is ABNF, whose prefix `*` would be misparsed as EBNF."""
    head_match = _RULE_HEAD.search(text)
    if head_match is None or head_match[2] != "=":
        return
    has_terminators = text.rstrip().endswith((";", "."))
    for match in _ABNF_TOKEN.finditer(text):
        operator = match["operator"]
        if operator and not (has_terminators and re.fullmatch(r"\d+\*", operator)):
            start = match.start() + operator.startswith(" ")
            raise InvalidConstraint(
                f"{operator.strip()!r} is ABNF syntax, which is not supported; "
                "use EBNF, with x* for repetition and | between alternatives",
                line=text.count("\n", 0, start) + 1,
                column=start - text.rfind("\n", 0, start),
            )


def join_multiword_names(text: str) -> str:
    """Replace the spaces in ISO EBNF rule names with underscores, preserving column numbers."""
    names = _MULTIWORD_RULE_NAME.findall(re.sub(_QUOTED_OR_COMMENT, '""', text))
    if not names:
        return text
    name_pattern = "|".join(sorted(names, key=len, reverse=True))

    def replace_spaces(match: re.Match[str]) -> str:
        return match[0].replace(" ", "_") if match["name"] else match[0]

    return re.sub(rf"{_QUOTED_OR_COMMENT}|\b(?P<name>{name_pattern})\b", replace_spaces, text)
