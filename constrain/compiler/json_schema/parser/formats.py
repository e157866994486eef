"""Regexes for the `format` keyword, shared by the grammar and the validator."""

import functools
import ipaddress
import re
from collections.abc import Callable

import idna

from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.grammar.parser.regexes import translate_regex
from constrain.compiler.json_schema.parser import patterns

_HEX = "[0-9A-Fa-f]"
_NON_ASCII_RANGES = (
    "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0001fffd\U00020000-\U0002fffd"
)

# RFC 3339 without year 0 and leap seconds, which Python's datetime cannot represent.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_MONTH_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_MONTH_DAY}|(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_HOUR_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_HOUR_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,12}})?"
_TIME = f"{_LOCAL_TIME}(?:[Zz]|[+-]{_HOUR_MINUTE})"


def _create_duration_units_pattern(designators: str) -> str:
    """Return a pattern for one or more duration components, in the order of `designators`."""
    units = [f"(?:[0-9]{{1,9}}{designator})" for designator in designators]
    alternatives = (
        unit + "".join(f"{next_unit}?" for next_unit in units[index + 1 :])
        for index, unit in enumerate(units)
    )
    return f"(?:{'|'.join(alternatives)})"


_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def create_ipv6_pattern() -> str:
    group = f"{_HEX}{{1,4}}"
    low_32_bits = f"(?:{group}:{group}|{IPV4})"
    tails = [f"(?:{group}:){{{count}}}{low_32_bits}" for count in range(5, -1, -1)] + [group, ""]
    heads = ["", *(f"(?:(?:{group}:){{0,{count}}}{group})?" for count in range(7))]
    compressed_forms = (f"{head}::{tail}" for head, tail in zip(heads, tails, strict=True))
    return f"(?:(?:{group}:){{6}}{low_32_bits}|{'|'.join(compressed_forms)})"


def _create_ipv4_network_pattern() -> str:
    """Return a pattern for an IPv4 network address, whose host bits are all zero."""
    alternatives = []
    for prefix_length in range(33):
        octets = []
        for first_bit in range(0, 32, 8):
            step = 1 << (8 - min(max(prefix_length - first_bit, 0), 8))
            octets.append(_OCTET if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})")
        alternatives.append(r"\.".join(octets) + f"/{prefix_length}")
    return "|".join([*alternatives, IPV4])


def _create_domain_pattern(extra_ranges: str = "") -> str:
    label = (
        f"[A-Za-z0-9{extra_ranges}](?:[A-Za-z0-9{extra_ranges}-]{{0,61}}[A-Za-z0-9{extra_ranges}])?"
    )
    return rf"{label}(?:\.{label})*"


def _create_email_pattern(extra_ranges: str = "") -> str:
    atom = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{extra_ranges}-]+"
    quoted_string = rf'"(?:[ !#-\[\]-~{extra_ranges}]|\\[ -~])+"'
    return (
        rf"(?:{atom}(?:\.{atom})*|{quoted_string})@"
        rf"(?:{_create_domain_pattern(extra_ranges)}|\[(?:{IPV4}|IPv6:{create_ipv6_pattern()})\])"
    )


def _create_uri_pattern(extra_ranges: str = "", allow_relative: bool = False) -> str:
    def create_char_pattern(extra_chars: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={extra_ranges}{extra_chars}-]|%{_HEX}{{2}})"

    segments = f"(?:/{create_char_pattern(':@')}*)*"
    authority = (
        rf"//(?:{create_char_pattern(':')}*@)?"
        rf"(?:\[{create_ipv6_pattern()}\]|{create_char_pattern('')}*)(?::[0-9]*)?{segments}"
    )
    absolute_path = f"{authority}|/(?:{create_char_pattern(':@')}+{segments})?"
    base = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{absolute_path}|{create_char_pattern(':@')}+{segments})?"
    if allow_relative:
        base = f"(?:{base}|{absolute_path}|{create_char_pattern('@')}+{segments})?"
    return rf"{base}(?:\?{create_char_pattern(':@/?')}*)?(?:#{create_char_pattern(':@/?')}*)?"


_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_NAME_CHAR = f"(?:[A-Za-z0-9_]|%{_HEX}{{2}})"
_VARIABLE = rf"{_NAME_CHAR}(?:\.?{_NAME_CHAR})*(?::[1-9][0-9]{{0,3}}|\*)?"

# Formats for Pydantic's network types. Pydantic's names remain annotations in a user's schema.
IPV4_INTERFACE = "x-constrain-ipv4-interface"
IPV6_INTERFACE = "x-constrain-ipv6-interface"
IPV4_NETWORK = "x-constrain-ipv4-network"
IPV6_NETWORK = "x-constrain-ipv6-network"
_IPV6_WITH_PREFIX = f"{create_ipv6_pattern()}(?:/(?:[1-9]?[0-9]|1[01][0-9]|12[0-8]))?"

_PATTERN_BY_FORMAT = {
    IPV4_INTERFACE: f"{IPV4}(?:/(?:[12]?[0-9]|3[0-2]))?",
    IPV6_INTERFACE: _IPV6_WITH_PREFIX,
    IPV4_NETWORK: _create_ipv4_network_pattern(),
    IPV6_NETWORK: _IPV6_WITH_PREFIX,
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    # These two formats are from the OpenAPI registry. They describe Pydantic's naive values.
    "time-local": _LOCAL_TIME,
    "date-time-local": f"{_DATE}[Tt]{_LOCAL_TIME}",
    "duration": (
        f"P(?:{_create_duration_units_pattern('YMD')}(?:T{_create_duration_units_pattern('HMS')})?"
        f"|T{_create_duration_units_pattern('HMS')}|{_create_duration_units_pattern('W')})"
    ),
    "email": _create_email_pattern(),
    "idn-email": _create_email_pattern(_NON_ASCII_RANGES),
    "hostname": rf"(?=.{{1,253}}\Z){_create_domain_pattern()}",
    "idn-hostname": _create_domain_pattern(_NON_ASCII_RANGES),
    "ipv4": IPV4,
    "ipv6": create_ipv6_pattern(),
    "uri": _create_uri_pattern(),
    "uri-reference": _create_uri_pattern(allow_relative=True),
    "iri": _create_uri_pattern(_NON_ASCII_RANGES),
    "iri-reference": _create_uri_pattern(_NON_ASCII_RANGES, allow_relative=True),
    "uri-template": (
        rf"(?:[!#$&-;=?-\[\]_a-z~{_NON_ASCII_RANGES}]|%{_HEX}{{2}}"
        rf"|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
    ),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]{{0,8}})(?:#|{_POINTER})",
    "regex": "(?s:.*)",
}


def _is_idn_hostname(text: str) -> bool:
    try:
        idna.encode(text)
    except UnicodeError:
        return False
    return True


def _is_ipv6_network(text: str) -> bool:
    interface = ipaddress.IPv6Interface(text)
    return interface.ip == interface.network.network_address


ADDITIONAL_VALIDATORS: dict[str, Callable[[str], bool]] = {
    IPV6_NETWORK: _is_ipv6_network,
    "regex": patterns.is_valid_pattern,
    "idn-hostname": _is_idn_hostname,
}
SUPPORTED_FORMATS = frozenset(_PATTERN_BY_FORMAT)


@functools.cache
def compile_format(format_name: str) -> Expr:
    return translate_regex(_PATTERN_BY_FORMAT[format_name])


def is_valid_string(format_name: str, text: str) -> bool:
    additional_validator = ADDITIONAL_VALIDATORS.get(format_name)
    return bool(re.fullmatch(_PATTERN_BY_FORMAT[format_name], text)) and (
        additional_validator is None or additional_validator(text)
    )
