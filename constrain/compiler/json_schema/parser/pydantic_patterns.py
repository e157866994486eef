"""JSON Schema patterns for the strings that Pydantic's types accept."""

import re
from collections.abc import Sequence

from constrain.compiler.json_schema.parser.formats import IPV4, create_ipv6_pattern

# Pydantic rejects the very large duration components that ISO 8601 allows.
_COUNT = "[0-9]{1,5}"
DURATION = (
    rf"^-?P(?=.)({_COUNT}Y)?({_COUNT}M)?({_COUNT}W)?({_COUNT}D)?"
    rf"(T(?=.)({_COUNT}H)?({_COUNT}M)?({_COUNT}(\.[0-9]{{1,6}})?S)?)?$"
)

_UNICODE_CLASSES = {"w": "Word", "d": "Nd", "s": "White_Space"}
_WORD_LOOKBEHIND = r"(?<=\p{Word})"
_NO_WORD_LOOKBEHIND = r"(?<!\p{Word})"
_BOUNDARIES = {
    "b": rf"(?:{_WORD_LOOKBEHIND}(?!\p{{Word}})|{_NO_WORD_LOOKBEHIND}(?=\p{{Word}}))",
    "B": rf"(?:{_WORD_LOOKBEHIND}(?=\p{{Word}})|{_NO_WORD_LOOKBEHIND}(?!\p{{Word}}))",
}
_LETTER_BY_FLAG = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}

_HOST_REQUIRED_SCHEMES = "http|https|ws|wss|ftp"
_LETTERS = "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0400-\u045f\u4e00-\u9fa5"
_LABEL = f"[{_LETTERS}0-9_-]"
# A host name whose last label is numeric would be parsed as an IPv4 address.
_HOST = rf"(({_LABEL}+\.)*[{_LETTERS}_-]{_LABEL}*\.?|{IPV4}|\[{create_ipv6_pattern()}\])"
_PORT = "(:([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_HEX = "[0-9A-Fa-f]"
_URL_CHAR = r"[^\x00-\x20]"


def convert_pattern(pattern: str, flags: int) -> str:
    """Convert a Pydantic `pattern` and its `re` `flags` to a JSON Schema pattern.

    Unless `flags` has `re.ASCII`, escapes such as `\\w` and `\\b` become Unicode properties.
    """

    def convert_escapes(match: re.Match[str], is_in_class: bool = False) -> str:
        if match[0].startswith("["):
            return re.sub(r"\\(.)", lambda escape: convert_escapes(escape, True), match[0])
        letter = match[1]
        if letter.lower() in _UNICODE_CLASSES:
            return rf"\{'p' if letter.islower() else 'P'}{{{_UNICODE_CLASSES[letter.lower()]}}}"
        return match[0] if is_in_class else _BOUNDARIES.get(letter, match[0])

    if not flags & re.ASCII:
        pattern = re.sub(r"\\(.)|\[(?:[^\]\\]|\\.)*+\]", convert_escapes, pattern)
    inline_flags = "".join(letter for flag, letter in _LETTER_BY_FLAG.items() if flags & flag)
    return f"(?{inline_flags}){pattern}" if inline_flags else pattern


def create_url_pattern(
    schemes: Sequence[str] | None, is_host_required: bool, allow_multiple_hosts: bool = False
) -> str:
    authority = rf"([^\x00-\x20/?#@\\,]+@)?{_HOST}{_PORT}"
    if allow_multiple_hosts:
        authority = f"{authority}(,{authority})*"
    hierarchical_part = f"://{authority}([/?#]{_URL_CHAR}*)?"
    if schemes is None:
        scheme = "[a-z][a-z0-9+.-]*"
        alternatives = [f"(?!file:){scheme}{hierarchical_part}"]
        if not is_host_required:
            alternatives.append(
                f"(?!({_HOST_REQUIRED_SCHEMES}|file):){scheme}:(///|/?(?!/)){_URL_CHAR}*"
            )
    else:
        alternatives = []
        if network_schemes := [re.escape(scheme) for scheme in schemes if scheme != "file"]:
            alternatives.append(f"({'|'.join(network_schemes)}){hierarchical_part}")
    if schemes is None or "file" in schemes:
        # A file URL has no user information and no port.
        alternatives.append(f"file://{_HOST}{'' if is_host_required else '?'}/{_URL_CHAR}*")
    return f"^({'|'.join(alternatives)})$"


def _create_email_pattern() -> str:
    """Return a pattern for the addresses that `email-validator` accepts, a subset of the RFC's."""
    atom = f"[{_LETTERS}0-9!#$%&'*+/=?^_`{{|}}~-]+"
    chars = f"{_LETTERS}0-9"
    domain = rf"([{chars}]([{chars}-]{{0,61}}[{chars}])?\.)+[A-Za-z]{{2,24}}"
    return rf"{atom}(\.{atom})*@{domain}"


def _create_base64_pattern(alt_chars: str) -> str:
    char = f"[A-Za-z0-9{alt_chars}]"
    return f"^({char}{{4}})*({char}{{2}}==|{char}{{3}}=)?$"


EMAIL = f"^{_create_email_pattern()}$"
NAME_AND_EMAIL = (
    rf"^({_create_email_pattern()}"
    rf"|[{_LETTERS}0-9][{_LETTERS}0-9 .'-]* <{_create_email_pattern()}>)$"
)
RESERVED_DOMAIN = r"(?i)\.(arpa|invalid|local|localhost|onion|test)>?$"
BASE64 = _create_base64_pattern("+/")
BASE64_URL = _create_base64_pattern("_-")
_DECIMAL = r"[0-9]{1,24}(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,2})?"
FRACTION = f"^-?([0-9]{{1,24}}/[1-9][0-9]{{0,23}}|{_DECIMAL})$"
COMPLEX = f"^-?{_DECIMAL}(j|[-+]{_DECIMAL}j)?$"
BYTE_SIZE = r"(?i)^[0-9]{1,15}(\.[0-9]{1,9})? ?(([kmgtpe]i?)?(b|bit))?$"
CARD_NUMBER = "^[0-9]{12,19}$"


def create_uuid_pattern(version: int) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"


def create_range_pattern(lower_bound: str, upper_bound: str) -> str:
    """Return a pattern for texts that start with an ISO date or time within the inclusive bounds.

    The pattern relies on ISO dates and times sorting lexicographically.
    """
    return (
        f"^(?={_create_bound_pattern(lower_bound, '9')}){_create_bound_pattern(upper_bound, '0')}"
    )


def _create_bound_pattern(bound: str, limit_digit: str) -> str:
    """Return a pattern for texts >= `bound` if `limit_digit` is "9", or <= `bound` if it is "0"."""
    step = 1 if limit_digit == "9" else -1
    alternatives = [bound]
    for index, char in enumerate(bound):
        if char.isdigit() and char != limit_digit:
            low, high = sorted([str(int(char) + step), limit_digit])
            alternatives.append(f"{bound[:index]}[{low}-{high}]")
    return f"({'|'.join(alternatives)})"
