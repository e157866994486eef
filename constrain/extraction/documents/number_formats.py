"""Excel number formats, implemented with Babel's nearly identical patterns."""

import decimal
import re
from decimal import Decimal

import babel.numbers

_FORMAT_TOKEN = re.compile(
    r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|[Ee][+-]0+|.', re.IGNORECASE | re.DOTALL
)
_DIGIT_PLACEHOLDERS = ("0", "#", "?")


def format_general_number(number: float) -> str:
    # Excel displays at most 15 significant digits.
    return str(number) if isinstance(number, int) else f"{number:.15g}"


def _get_literal_text(token: str) -> str:
    if token[0] == "[":
        # A currency such as [$€-407], or a color, which has no text.
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": " ", "*": ""}.get(token[0], token)


def apply_number_format(number: float, number_format: str) -> str:
    """Format `number` as Excel displays it with `number_format`.

    Falls back to the General format if `number_format` has a condition or a fraction, or would hide
    the number.
    """
    sections: list[list[str]] = [[]]
    for token in _FORMAT_TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    uses_negative_section = number < 0 and len(sections) > 1
    tokens = sections[uses_negative_section]
    digit_indices = [
        index
        for index, token in enumerate(tokens)
        if token in _DIGIT_PLACEHOLDERS or token[:2].upper() in ("E+", "E-")
    ]
    if not digit_indices or "/" in tokens or re.search(r"\[[<>=]", number_format):
        return " ".join(
            [
                format_general_number(number),
                *(_get_literal_text(token).strip() for token in tokens if token[0] in '"['),
            ]
        ).strip()

    start = digit_indices[0] - (tokens[digit_indices[0] - 1 : digit_indices[0]] == ["."])
    end = digit_indices[-1] + 1
    magnitude = abs(Decimal(format_general_number(number))) * 100 ** tokens.count("%")
    while tokens[end : end + 1] == [","]:
        magnitude /= 1000
        del tokens[end]
    prefix, suffix = (
        "".join(map(_get_literal_text, affix_tokens))
        for affix_tokens in (tokens[:start], tokens[end:])
    )
    text = f"{prefix}{_format_digits(magnitude, tokens[start:end])}{suffix}".strip()
    # Add the sign if the format marks a negative number only by color.
    is_sign_missing = number < 0 and not (
        uses_negative_section and re.search(r"[-−(]", prefix + suffix)
    )
    return f"-{text}" if is_sign_missing else text


def _format_digits(magnitude: Decimal, tokens: list[str]) -> str:
    pattern = "".join(token for token in tokens if re.fullmatch(r"[0#?.,]|[Ee][+-]0+", token))
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits = babel.numbers.format_decimal(magnitude, pattern.upper().replace("?", "#"), "en")
    if pattern == "".join(tokens) or not digits.isdecimal():
        return digits
    # Insert the literals between the digits, as in 000-00-0000.
    text = ""
    for token in reversed(tokens):
        text = (digits[-1:] if token in _DIGIT_PLACEHOLDERS else _get_literal_text(token)) + text
        digits = digits[:-1] if token in _DIGIT_PLACEHOLDERS else digits
    return digits + text
