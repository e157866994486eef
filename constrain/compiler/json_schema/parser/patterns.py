"""The `pattern` keyword: converts ECMA-262 regexes to Python syntax, and compiles them."""

import functools
import re

import regex

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.grammar.parser.regexes import (
    get_all_characters,
    parse_regex,
    translate_regex,
)
from constrain.errors import InvalidConstraint, UnenforceableRegex

_TIMEOUT_SECONDS = 1.0
_WHITESPACE_RANGES = (
    *charsets.from_characters("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000"),
    (0x2000, 0x200A),
)
_ESCAPE = r"\\[pP]\{[^}]*\}|\\[ux]\{\w+\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\c[A-Za-z]|\\."
_TOKEN = re.compile(rf"\[(?:[^\]\\]|\\.)*+\]|\\k<\w+>|{_ESCAPE}|\(\?<(?=\w)|\$", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)


def _format_ranges(charset: charsets.CharSet) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in charset)


@functools.lru_cache(maxsize=64)
def _expand_class_escape(escape: str) -> str | None:
    """Return the character class body for a `\\s` or `\\p` escape or its negation, else None."""
    if escape[1:2] in ("s", "S"):
        charset = charsets.merge_ranges(_WHITESPACE_RANGES)
    elif escape[1:3] in ("p{", "P{"):
        try:
            matches = regex.finditer(rf"\p{escape[2:]}+", get_all_characters())
        except regex.error:
            raise InvalidConstraint(f"{escape} is not a Unicode property") from None
        charset = tuple((match.start(), match.end() - 1) for match in matches)
    else:
        return None
    return _format_ranges(charsets.invert_ranges(charset) if escape[1].isupper() else charset)


def _convert_character_escape(token: str) -> str:
    if token[1:3] in ("u{", "x{"):
        return f"\\U{token[3:-1]:0>8}"
    if len(token) == 12:
        return re.escape(bytes.fromhex(token[2:6] + token[8:]).decode("utf-16-be", "replace"))
    if len(token) == 3:
        return f"\\x{ord(token[2]) % 32:02x}"
    return r"\Z" if token == r"\z" else token


def _convert_character_class(token: str) -> str:
    is_negated = token.startswith("[^")
    items = _CLASS_TOKEN.findall(token[1 + is_negated : -1])
    if not items:
        return r"[\s\S]" if is_negated else r"[^\s\S]"
    is_class_escape = [item[0] == "\\" and item[1] in "dDwWsSpP" for item in items]
    converted_items = []
    for index, item in enumerate(items):
        # A hyphen next to a class escape such as \w is a literal, not a range operator.
        if item in "[&|~" or (item == "-" and any(is_class_escape[max(index - 1, 0) : index + 2])):
            converted_items.append("\\" + item)
        else:
            converted_items.append(_expand_class_escape(item) or _convert_character_escape(item))
    return f"[{'^' * is_negated}{''.join(converted_items)}]"


def _convert_token(match: re.Match[str]) -> str:
    token = match[0]
    match token[:2]:
        case "$":
            return r"\Z"
        case "(?":
            return "(?P<"
        case "\\k" if len(token) > 2:
            return f"(?P={token[3:-1]})"
    if token[0] == "[":
        return _convert_character_class(token)
    class_body = _expand_class_escape(token)
    return f"[{class_body}]" if class_body else _convert_character_escape(token)


@functools.lru_cache(maxsize=1024)
def _convert_to_python(pattern: str) -> str:
    return _TOKEN.sub(_convert_token, pattern)


@functools.lru_cache(maxsize=1024)
def compile_pattern(pattern: str, is_conservative: bool = True) -> Expr | None:
    """Return the language of the strings that contain `pattern`, or None if it is unenforceable.

    Validators disagree on `\\w` and `\\d` for non-ASCII characters. `is_conservative` excludes the
    strings on which they disagree.
    """
    try:
        return translate_regex(
            _convert_to_python(pattern), re.ASCII, is_search=True, is_conservative=is_conservative
        )
    except UnenforceableRegex:
        return None


def has_match(pattern: str, text: str) -> bool:
    """Return True if `text` contains a match of `pattern`. Raise `InvalidConstraint` on timeout."""
    try:
        return bool(
            regex.search(_convert_to_python(pattern), text, regex.ASCII, timeout=_TIMEOUT_SECONDS)
        )
    except TimeoutError:
        raise InvalidConstraint(
            f"the pattern {pattern!r} backtracks for more than {_TIMEOUT_SECONDS:g} s on "
            f"{text[:40]!r}; remove its nested repetition"
        ) from None


def is_valid_pattern(text: str) -> bool:
    try:
        parse_regex(_TOKEN.sub(_convert_token, text), re.ASCII)
    except InvalidConstraint:
        return False
    return True
