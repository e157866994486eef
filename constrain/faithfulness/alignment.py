"""Reformats a model's complete answer so that it satisfies a constraint.

Only whitespace, quoting, case and final punctuation may change, so no value is selected here.
"""

import json
import re
from collections.abc import Iterator

from constrain.constraints.base import Constraint
from constrain.faithfulness.steps import create_matcher_at_prefix
from constrain.matchers.base import Matcher

CODE_BLOCK = re.compile(r"```[^\n`]*\n(.*?)```", re.DOTALL)

_MARKUP = re.compile(r"(\*\*|`+|\"|')(.+?)\1\.?", re.DOTALL)
_FINAL_PUNCTUATION = re.compile(r"(?<=[\w'\")])[.;!。]\Z")
_WHITESPACE = re.compile(r"\s+")
_QUOTED = re.compile(r"""(?<!\w)(["'`])([^"'`\\\n]*)\1(?!\w)""")
_UNQUOTED = re.compile(r"""(?<![^\s=(,])[^\s"'`,;)]+""")
_WORD_OR_CHARACTER = re.compile(r"\w+|.", re.DOTALL)
_SEPARATORS = frozenset("=<>+,;:()[]{}|&")
"""Whitespace is optional only next to these. Removing it would turn `/a /b` into `/a/b`."""
_INTEGRAL_DECIMAL = re.compile(r"(-?[0-9]+)\.0{1,2}")
"""Three zeros may be a group of thousands."""
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{2}0")
"""A model would not generate 2.400 for 2.4, so that may be 2400 copied in a local format."""


class JsonNumber(str):
    """A JSON number as the model generated it, so that 3.0 stays distinct from 3."""


def align_answer(answer: str, constraint: Constraint) -> str | None:
    """Return all of `answer`, reformatted to satisfy `constraint`, or None if it cannot be."""
    align = _align_json if constraint.is_json else _align_text
    variants = (align(text, constraint) for text in _iterate_unwrapped(answer))
    return next((variant for variant in variants if variant is not None), None)


def align_json_value(value: object, constraint: Constraint) -> str | None:
    """Like `align_answer`, for a value that was parsed with `JsonNumber` as its number type."""
    if isinstance(value, JsonNumber) and constraint.is_json and _AMBIGUOUS_NUMBER.fullmatch(value):
        return None
    exact_text = serialize_json(value) if constraint.is_json else value
    if isinstance(exact_text, str) and is_accepted(constraint, exact_text):
        return str(exact_text)
    if isinstance(value, bool):
        return align_answer(serialize_json(value), constraint)
    return align_answer(str(value), constraint) if isinstance(value, str) else None


def can_align_prefix(prefix: str, constraint: Constraint) -> bool:
    """Return True if `prefix` may be the start of an answer that `align_answer` accepts."""
    matcher = create_matcher_at_prefix(constraint, b"")
    variants = _list_case_variants(prefix.strip(" \n*`\"'.;!"))
    quotes = ("", '"') if constraint.is_json else ("",)
    return any(
        matcher.can_accept_bytes((quote + text).encode()) for text in variants for quote in quotes
    )


def is_accepted(constraint: Constraint, text: str) -> bool:
    """Return True if the mask allows `text` as a complete output. No Python validator runs."""
    matcher = create_matcher_at_prefix(constraint, b"")
    return _try_advance(matcher, text) and matcher.is_accepting()


def serialize_json(value: object) -> str:
    if isinstance(value, JsonNumber):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(serialize_json, value))}]"
    if isinstance(value, dict):
        members = (f"{serialize_json(key)}: {serialize_json(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    return json.dumps(value, ensure_ascii=False)


def _try_advance(matcher: Matcher, text: str) -> bool:
    data = text.encode(errors="replace")
    is_allowed = matcher.can_accept_bytes(data)
    if is_allowed:
        matcher.accept_bytes(data)
    return is_allowed


def _iterate_unwrapped(answer: str) -> Iterator[str]:
    """Yield `answer`, and then its content without each kind of enclosing markup."""
    text = answer.strip()
    yield text
    if (block := CODE_BLOCK.fullmatch(text)) and "```" not in block[1]:
        yield (text := block[1].strip())
    elif (markup := _MARKUP.fullmatch(text)) and markup[1] not in markup[2]:
        yield (text := markup[2])
    if _FINAL_PUNCTUATION.search(text):
        yield text[:-1]


def _list_case_variants(text: str) -> list[str]:
    return list(dict.fromkeys([text, text.lower(), text.capitalize(), text.upper(), text.title()]))


def _align_json(text: str, constraint: Constraint) -> str | None:
    variants = _list_case_variants(text)
    candidates = [*variants[:2], *map(serialize_json, variants)]
    if integer := _INTEGRAL_DECIMAL.fullmatch(text):
        candidates.append(integer[1])
    return next((candidate for candidate in candidates if is_accepted(constraint, candidate)), None)


def _align_text(text: str, constraint: Constraint) -> str | None:
    # A single letter changes case only if it is the entire answer: `ls -L` is not `ls -l`.
    for variant in _list_case_variants(text) if constraint.is_choice or len(text) == 1 else [text]:
        if is_accepted(constraint, variant):
            return variant
    matcher = create_matcher_at_prefix(constraint, b"")
    aligned_units: list[str] = []
    index = 0
    while index < len(text):
        for unit_text, end in _iterate_variants(text, index):
            if _try_advance(matcher, unit_text):
                aligned_units.append(unit_text)
                index = end
                break
        else:
            return None
    for suffix in ("", ";", ".", "\n", ";\n"):
        candidate = matcher.fork()
        if _try_advance(candidate, suffix) and candidate.is_accepting():
            return "".join(aligned_units) + suffix
    return None


def _iterate_variants(text: str, index: int) -> Iterator[tuple[str, int]]:
    """Yield each variant of the unit at `index` with the unit's end, the most literal first."""
    previous_character = text[index - 1 : index]
    if whitespace := _WHITESPACE.match(text, index):
        end = whitespace.end()
        yield from ((variant, end) for variant in (whitespace[0], " ", "\n"))
        if not _SEPARATORS.isdisjoint(previous_character + text[end : end + 1]):
            yield "", end
        return
    variants = list(_iterate_unit_variants(text, index))
    yield from variants
    if not _SEPARATORS.isdisjoint(previous_character + text[index]):
        yield from ((f" {variant}", end) for variant, end in variants)


def _iterate_unit_variants(text: str, index: int) -> Iterator[tuple[str, int]]:
    if quoted := _QUOTED.match(text, index):
        # Without quotes, whitespace would split the literal.
        quotes = (quoted[1], '"', "'") if _WHITESPACE.search(quoted[2]) else (quoted[1], *"\"'", "")
        for content in _list_case_variants(quoted[2]):
            yield from ((quote + content + quote, quoted.end()) for quote in quotes)
    unit = _WORD_OR_CHARACTER.match(text, index)
    assert unit is not None
    word = unit[0]
    can_change_case = len(word) > 1 and word in (word.lower(), word.capitalize(), word.upper())
    for variant in _list_case_variants(word) if can_change_case else [word]:
        yield variant, unit.end()
    if unquoted := _UNQUOTED.match(text, index):
        yield from ((quote + unquoted[0] + quote, unquoted.end()) for quote in "'\"")
