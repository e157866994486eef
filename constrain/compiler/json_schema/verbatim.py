"""Matches verbatim copies of a source text.

A verbatim copy is non-empty, and starts and ends at word boundaries. All runs of whitespace are
equivalent.
"""

import functools
from collections.abc import Iterator

import regex

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.parser.regexes import translate_regex

type Span = tuple[int, int]

# These scripts do not separate words with spaces, or join several words into one.
_UNSPACED_SCRIPTS = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hira", "Kana", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt")
)
WORD_CHARACTER_PATTERN = rf"[[\w--[{_UNSPACED_SCRIPTS}]]\p{{Mn}}]"
_SEGMENT = regex.compile(rf"{WORD_CHARACTER_PATTERN}+|.", regex.DOTALL | regex.VERSION1)
_WORD_INTERIOR = regex.compile(
    rf"(?<={WORD_CHARACTER_PATTERN}){WORD_CHARACTER_PATTERN}", regex.VERSION1
)


@functools.cache
def _get_trimmed_text_language() -> ex.Expr:
    return translate_regex(r"(?s)\S(?:.*\S)?")


def create_verbatim_language(source: str) -> ex.Expr:
    """Return the language of the copies of `source`, with original or collapsed whitespace."""
    source_variants = dict.fromkeys([" ".join(source.split()), source.strip()])
    substrings = [ex.create_substring(_SEGMENT.findall(variant)) for variant in source_variants]
    return ex.create_intersection(ex.create_alternation(*substrings), _get_trimmed_text_language())


def iterate_word_spans(source: str) -> Iterator[Span]:
    """Yield the span of each word and each non-word character, the units of a verbatim copy."""
    return (segment.span() for segment in _SEGMENT.finditer(source))


def find_verbatim_spans(
    value: str, source: str, start: int = 0, end: int | None = None
) -> Iterator[Span]:
    """Yield the spans of `source` between `start` and `end` that match `value`, in order."""
    if not value or value != value.strip():
        return
    first_word, *remaining_words = value.split()
    end = len(source) if end is None else end
    while (start := source.find(first_word, start, end)) >= 0:
        match_end = _match_words(remaining_words, source, start + len(first_word))
        is_valid_span = (
            match_end is not None
            and match_end <= end
            and not has_partial_word(source, start, match_end)
        )
        if match_end is not None and is_valid_span:
            yield start, match_end
            start = match_end
        else:
            start += 1


def _match_words(words: list[str], source: str, position: int) -> int | None:
    """Match `words` at `position`, each after whitespace. Return the end index, or None."""
    for word in words:
        whitespace_start = position
        while source[position : position + 1].isspace():
            position += 1
        if position == whitespace_start or not source.startswith(word, position):
            return None
        position += len(word)
    return position


def has_partial_word(source: str, start: int, end: int) -> bool:
    """Return True if the index `start` or `end` is inside a word of `source`."""
    return any(_WORD_INTERIOR.match(source, position) for position in (start, end))


def is_verbatim_copy(value: str, source: str) -> bool:
    return any(find_verbatim_spans(value, source))
