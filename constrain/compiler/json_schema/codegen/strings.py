"""Compiles string languages to expressions for their JSON encodings."""

import functools
import json
from collections.abc import Iterable

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.grammar.parser.regexes import translate_regex
from constrain.compiler.json_schema.normalize.ir import NormalizedSchema

_ESCAPED_CHARACTERS = charsets.merge_ranges([(0x00, 0x1F), (0x22, 0x22), (0x5C, 0x5C)])
_QUOTE = ex.create_literal('"')
# Surrogate escapes must form a pair, which counts as one character.
_JSON_STRING_CHARACTER = translate_regex(
    r'[^"\\\x00-\x1f]|\\(?:["\\/bfnrt]|u(?:[0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}'
    r"|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))"
)
# llguidance stores repeat counts in 32 bits, and no output reaches this length.
_MAX_REPEAT_COUNT = 1 << 30


def _escape_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@functools.lru_cache(maxsize=256)
def _compile_escape_sequences(charset: charsets.CharSet) -> Expr:
    last_chars_by_prefix: dict[str, str] = {}
    for escape in map(_escape_text, charsets.iterate_characters(charset)):
        last_chars_by_prefix[escape[1:-1]] = last_chars_by_prefix.get(escape[1:-1], "") + escape[-1]
    alternatives = [
        ex.create_sequence(ex.create_literal(prefix), ex.create_character_choice(last_chars))
        for prefix, last_chars in last_chars_by_prefix.items()
    ]
    return ex.create_sequence(ex.create_literal("\\"), ex.create_alternation(*alternatives))


def _encode_node(node: Expr) -> Expr:
    """JSON-escape `node`. One encoding per character preserves intersections and complements."""
    match node:
        case ex.TextLiteral():
            return ex.create_literal(_escape_text(node.text))
        case ex.CharacterClass():
            unescaped_class = ex.create_character_class(
                charsets.subtract_ranges(node.ranges, _ESCAPED_CHARACTERS)
            )
            return ex.create_alternation(
                unescaped_class,
                _compile_escape_sequences(
                    charsets.intersect_ranges(node.ranges, _ESCAPED_CHARACTERS)
                ),
            )
        case ex.Substring():
            return ex.create_substring(map(_escape_text, node.chunks))
        case ex.Complement():
            return ex.create_intersection(ex.create_repeat(_encode_node(ex.ANY_CHAR)), node)
    return node


def encode_language(language: Expr) -> Expr:
    """Return an expression for the quoted and escaped form of each string in `language`."""
    return ex.create_sequence(_QUOTE, ex.create_rewriter(_encode_node)(language), _QUOTE)


def compile_string_literal(text: str) -> Expr:
    return ex.create_literal(f'"{_escape_text(text)}"')


def exclude_strings(texts: Iterable[str]) -> Expr:
    return ex.create_complement(ex.create_alternation(*map(ex.create_literal, texts)))


def _apply_length_bounds(char: Expr, schema: NormalizedSchema) -> Expr:
    max_count = None if (schema.max_size or 0) > _MAX_REPEAT_COUNT else schema.max_size
    return ex.create_repeat(char, min(schema.min_size, _MAX_REPEAT_COUNT), max_count)


def create_string_language(schema: NormalizedSchema) -> Expr:
    """Return an expression for the string values of `schema`, without JSON quotes and escapes."""
    enum_language = ex.ANY_TEXT
    if schema.values is not None:
        enum_language = ex.create_alternation(
            *[ex.create_literal(value.data) for value in schema.values]
        )
    non_excluded_language = exclude_strings(value.data for value in schema.excluded_values)
    return ex.create_intersection(
        enum_language,
        *schema.languages,
        _apply_length_bounds(ex.ANY_CHAR, schema),
        non_excluded_language,
    )


def compile_string(schema: NormalizedSchema) -> Expr:
    if schema.languages or schema.excluded_values:
        return encode_language(create_string_language(schema))
    return ex.create_sequence(_QUOTE, _apply_length_bounds(_JSON_STRING_CHARACTER, schema), _QUOTE)
