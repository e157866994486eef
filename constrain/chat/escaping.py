"""Escaping that keeps special token names in user-supplied text from becoming special tokens.

An escape marker is inserted into each such name before the template is rendered. Every intact name
in the rendered prompt therefore comes from the template.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, cast

from constrain.chat.model import ChatModel
from constrain.matchers.vocabulary import Vocabulary

# The marker consists of digits, which template filters preserve, and is random, so that no input
# contains it.
_ESCAPE_MARKER = str(10**24 + secrets.randbelow(10**24))
_DATA_START_MARKER, _DATA_END_MARKER, _SLASH_ESCAPE_MARKER = (
    f"{_ESCAPE_MARKER[::-1]}{digit}" for digit in "123"
)
_DATA_PATTERN = re.compile(f"{_DATA_START_MARKER}(.*?){_DATA_END_MARKER}", re.DOTALL)
_WORD_JOINER = "\u2060"


def is_markup_token(vocabulary: Vocabulary, token: int) -> bool:
    """Return True if `token` is a special token or an added token that looks like a tag.

    Other added tokens, such as runs of spaces, have no meaning in a template.
    """
    is_tag = token in vocabulary.added_tokens and vocabulary.pieces[token][:1] in (b"<", b"[")
    return is_tag or token in vocabulary.special_tokens


def _get_markup_pattern(vocabulary: Vocabulary) -> re.Pattern[str]:
    """Return a cached regex that matches the name of any markup token in `vocabulary`."""

    def build_pattern() -> re.Pattern[str]:
        tokens = vocabulary.special_tokens | vocabulary.added_tokens
        pieces = (
            vocabulary.pieces[token] for token in tokens if is_markup_token(vocabulary, token)
        )
        names = [piece.decode(errors="ignore") for piece in pieces]
        return re.compile("|".join(re.escape(name) for name in names if len(name) > 1) or "(?!)")

    pattern: re.Pattern[str] = vocabulary.derived.get_or_create("markup names", build_pattern)
    return pattern


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of `value` with `transform` applied to every nested string and key."""
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, Mapping):
        return {
            _map_strings(key, transform): _map_strings(item, transform)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform) for item in value]
    return value


def escape_special_tokens(value: Any, vocabulary: Vocabulary) -> Any:
    """Return a copy of `value` with the markup token names escaped in every nested string."""
    markup_pattern = _get_markup_pattern(vocabulary)

    def escape_text(text: str) -> str:
        replacement_count = 1
        # Repeat, because one name can be nested in another.
        while replacement_count:
            text, replacement_count = markup_pattern.subn(
                lambda match: match[0][0] + _ESCAPE_MARKER + match[0][1:], text
            )
        return text

    return _map_strings(value, escape_text)


def add_data_delimiters(text: str) -> str:
    """Mark `text`, such as a schema or a document, as data for `escape_template_switches`.

    Some templates treat a word such as /think in a message as a switch and remove it.
    """
    return f"{_DATA_START_MARKER}{text}{_DATA_END_MARKER}"


def strip_data_delimiters(text: str) -> str:
    return _DATA_PATTERN.sub(r"\1", text)


def escape_template_switches(value: Any, is_all_data: bool = False) -> Any:
    """Escape the slashes in delimited data, or in all strings if `is_all_data`.

    `value` must be a result of `escape_special_tokens`. `unescape_template_switches` reverses the
    escaping.
    """

    def escape_slashes(text: str) -> str:
        return text.replace("/", f"/{_SLASH_ESCAPE_MARKER}")

    def escape_slashes_in_data(text: str) -> str:
        return _DATA_PATTERN.sub(lambda match: escape_slashes(match[1]), text)

    return _map_strings(value, escape_slashes if is_all_data else escape_slashes_in_data)


def unescape_template_switches(text: str) -> str:
    return text.replace(_SLASH_ESCAPE_MARKER, "")


def tokenize_escaped_text(model: ChatModel, text: str) -> list[int]:
    """Tokenize the rendered prompt `text`, encoding escaped names as ordinary text."""
    first_fragment, *fragments = text.split(_ESCAPE_MARKER)
    tokens = model.tokenize(first_fragment, first=False)
    for fragment in fragments:
        markup_match = _get_markup_pattern(model.vocabulary).search(fragment)
        literal_text = fragment[: markup_match.start()] if markup_match else fragment
        # Avoid `model.tokenize` if possible: a SentencePiece tokenizer would prepend a space.
        literal_tokens = model.vocabulary.spell(literal_text.encode(errors="replace"))
        tokens += (
            model.tokenize(literal_text, first=False) if literal_tokens is None else literal_tokens
        )
        tokens += model.tokenize(fragment[len(literal_text) :], first=False)
    return tokens


def escape_for_external_tokenizer[T](value: T) -> T:
    """Replace each escape marker with U+2060, so that another tokenizer sees no intact name."""
    return cast(T, _map_strings(value, lambda text: text.replace(_ESCAPE_MARKER, _WORD_JOINER)))
