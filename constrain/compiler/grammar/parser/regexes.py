"""Translates a Python regex to an expression.

An assertion constrains text outside its own match, so a pattern is translated from right to left,
and each node receives a continuation: the expression that must follow it. Because of `^`, `\\b` and
lookbehinds, a continuation has one expression for each class of preceding character.
"""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.analysis.loops import eliminate_recursion
from constrain.compiler.grammar.charsets import CharSet
from constrain.compiler.grammar.expressions import ANY_TEXT, EMPTY_LANGUAGE, EPSILON, Expr
from constrain.compiler.grammar.parser.internals import re_compiler, re_parser
from constrain.errors import InvalidConstraint, UnenforceableRegex

# An opcode of `re`'s parse tree, and its argument.
type _RegexNode = tuple[Any, Any]
type _Continuation = tuple[Expr, ...]

_SINGLE_CHARACTER_OPCODES = {"LITERAL", "NOT_LITERAL", "ANY", "IN"}
_REPEAT_OPCODES = {"MAX_REPEAT", "MIN_REPEAT"}
_UNSUPPORTED_CONSTRUCT_BY_OPCODE = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}
_NEWLINE = charsets.from_characters("\n")
_WORD_CHARACTER_NODE = re_parser.parse(r"\w")[0]
_MAX_TRANSLATION_STEPS = 20_000


def translate_regex(
    pattern: str, flags: int = 0, *, is_search: bool = False, is_conservative: bool = False
) -> Expr:
    """Return an expression for the texts that `re.fullmatch(pattern, text, flags)` accepts.

    With `is_search`, use the semantics of `re.search`. With `is_conservative`, a character class
    contains only the characters that it matches both with and without `re.ASCII`.

    Raises:
        InvalidConstraint: `pattern` is malformed.
        UnenforceableRegex: `pattern` has a construct that a token mask cannot enforce.
    """
    tree = parse_regex(pattern, flags)
    try:
        return _RegexTranslator(tree, is_conservative).translate_pattern(is_search)
    except RecursionError:
        raise UnenforceableRegex(
            "a group whose nesting or repetition exceeds the recursion limit"
        ) from None


def parse_regex(pattern: str, flags: int) -> Any:
    """Return `re`'s parse tree of `pattern`. Raise `InvalidConstraint` if it is malformed."""
    try:
        with warnings.catch_warnings():
            # `re` warns that "[[" and "--" may change meaning. The current meaning is enforced.
            warnings.simplefilter("ignore", FutureWarning)
            return re_parser.parse(pattern, flags)
    except re.error as error:
        raise InvalidConstraint(error.msg, line=error.lineno or 1, column=error.colno) from None
    except (OverflowError, ValueError) as error:
        raise InvalidConstraint(str(error), line=1) from None
    except RecursionError:
        raise InvalidConstraint("the pattern is nested too deeply", line=1) from None


@functools.cache
def get_all_characters() -> str:
    """Return a string in which each index holds the character with that code point."""
    code_points = np.arange(charsets.MAX_CODE_POINT + 1, dtype="<u4")
    return code_points.tobytes().decode("utf-32-le", "surrogatepass")


@functools.lru_cache(maxsize=1024)
def _scan_matching_characters(opcode: Any, argument: Any, flags: int) -> CharSet:
    """Run a node over all characters with `re`, so that case folding and `\\w` agree with `re`."""
    state = re_parser.State()
    state.flags = flags
    character_pattern = re_parser.SubPattern(state, [(opcode, argument)])
    repeated_pattern = re_parser.SubPattern(
        state, [(re_parser.MAX_REPEAT, (1, re_parser.MAXREPEAT, character_pattern))]
    )
    matches = re_compiler.compile(repeated_pattern, flags).finditer(get_all_characters())
    return charsets.intersect_ranges(
        tuple((match.start(), match.end() - 1) for match in matches), charsets.ALL_CHARACTERS
    )


def _compute_charset(node: _RegexNode, flags: int) -> CharSet:
    """Return the characters that the single-character `node` matches under `flags`."""
    opcode, argument = node
    if opcode.name == "ANY":
        return charsets.ALL_CHARACTERS if flags & re.DOTALL else charsets.invert_ranges(_NEWLINE)
    if flags & re.IGNORECASE:
        hashable_argument = tuple(argument) if opcode.name == "IN" else argument
        return _scan_matching_characters(
            opcode, hashable_argument, flags & (re.IGNORECASE | re.ASCII | re.UNICODE)
        )
    if opcode.name != "IN":
        literal = ((argument, argument),)
        return literal if opcode.name == "LITERAL" else charsets.invert_ranges(literal)
    ranges: list[tuple[int, int]] = []
    for item_opcode, value in argument:
        if item_opcode.name == "CATEGORY":
            ranges += _scan_matching_characters(
                opcode, ((item_opcode, value),), flags & (re.ASCII | re.UNICODE)
            )
        elif item_opcode.name != "NEGATE":
            ranges.append(value if item_opcode.name == "RANGE" else (value, value))
    charset = charsets.merge_ranges(ranges)
    return charsets.invert_ranges(charset) if argument[0][0].name == "NEGATE" else charset


def _apply_inline_flags(flags: int, added_flags: int, removed_flags: int) -> int:
    if added_flags & (re.ASCII | re.UNICODE):
        flags &= ~(re.ASCII | re.UNICODE)
    return (flags | added_flags) & ~removed_flags


def _iterate_assertions(
    nodes: Sequence[_RegexNode], flags: int
) -> Iterator[tuple[_RegexNode, int]]:
    """Yield each anchor and lookaround in `nodes`, with its flags. Reject unsupported opcodes."""
    for opcode, argument in nodes:
        if opcode.name in _UNSUPPORTED_CONSTRUCT_BY_OPCODE:
            raise UnenforceableRegex(_UNSUPPORTED_CONSTRUCT_BY_OPCODE[opcode.name])
        if opcode.name in ("AT", "ASSERT", "ASSERT_NOT"):
            yield (opcode, argument), flags
        if opcode.name == "SUBPATTERN":
            yield from _iterate_assertions(argument[3], _apply_inline_flags(flags, *argument[1:3]))
        elif opcode.name == "BRANCH":
            for branch in argument[1]:
                yield from _iterate_assertions(branch, flags)
        elif opcode.name in (*_REPEAT_OPCODES, "ASSERT", "ASSERT_NOT"):
            yield from _iterate_assertions(argument[-1], flags)


class _RegexTranslator:
    """Translates `re`'s parse tree to an expression, in continuation-passing style."""

    def __init__(self, tree: Any, is_conservative: bool) -> None:
        self._tree = tree
        self._is_conservative = is_conservative
        self._step_count = 0
        lookbehind_charsets = [
            self._get_lookbehind_charset(*assertion)
            for assertion in _iterate_assertions(tree, tree.state.flags)
        ]
        # The classes of the preceding character. The empty class represents the start of the text.
        self._preceding_classes: list[CharSet] = [
            (),
            *charsets.partition_characters({charsets.ALL_CHARACTERS, *lookbehind_charsets}),
        ]

    def translate_pattern(self, is_search: bool) -> Expr:
        padding = ANY_TEXT if is_search else EPSILON
        continuation = self._translate_sequence(
            self._tree, self._tree.state.flags, self._create_continuation(padding)
        )
        return eliminate_recursion(self._prepend_expression(padding, continuation)[0])

    def _create_continuation(self, expression: Expr) -> _Continuation:
        """Return a continuation that is `expression` for every preceding character."""
        return (expression,) * len(self._preceding_classes)

    def _get_lookbehind_charset(self, assertion: _RegexNode, flags: int) -> CharSet:
        """Return the set against which `assertion` tests the preceding character."""
        opcode, argument = assertion
        if opcode.name == "AT":
            if argument.name in ("AT_BOUNDARY", "AT_NON_BOUNDARY"):
                return _compute_charset(_WORD_CHARACTER_NODE, flags)
            return _NEWLINE if argument.name == "AT_BEGINNING" and flags & re.MULTILINE else ()
        direction, body = argument
        if direction > 0:
            return ()
        if len(body) != 1 or body[0][0].name not in _SINGLE_CHARACTER_OPCODES:
            raise UnenforceableRegex("a lookbehind of more than one character")
        return _compute_charset(body[0], flags)

    def _translate_consuming_nodes(self, nodes: Sequence[_RegexNode], flags: int) -> Expr:
        """Translate `nodes`, which must not contain an assertion."""
        items = []
        for opcode, argument in nodes:
            if opcode.name in _SINGLE_CHARACTER_OPCODES:
                charset = _compute_charset((opcode, argument), flags)
                if self._is_conservative:
                    unicode_charset = _compute_charset(
                        (opcode, argument), flags & ~re.ASCII | re.UNICODE
                    )
                    charset = charsets.intersect_ranges(charset, unicode_charset)
                items.append(ex.create_character_class(charset))
            elif opcode.name == "SUBPATTERN":
                items.append(
                    self._translate_consuming_nodes(
                        argument[3], _apply_inline_flags(flags, *argument[1:3])
                    )
                )
            elif opcode.name == "BRANCH":
                items.append(
                    ex.create_alternation(
                        *[self._translate_consuming_nodes(branch, flags) for branch in argument[1]]
                    )
                )
            elif opcode.name in _REPEAT_OPCODES:
                min_count, max_count, body = argument
                max_count = None if max_count == re_parser.MAXREPEAT else max_count
                items.append(
                    ex.create_repeat(
                        self._translate_consuming_nodes(body, flags), min_count, max_count
                    )
                )
            elif opcode.name == "FAILURE":
                items.append(EMPTY_LANGUAGE)
            else:
                raise UnenforceableRegex(f"the construct {opcode.name}")
        return ex.create_sequence(*items)

    def _prepend_expression(self, prefix: Expr, continuation: _Continuation) -> _Continuation:
        """Return the continuation that matches `prefix` and then `continuation`."""
        if len(set(continuation)) == 1:
            return self._create_continuation(ex.create_sequence(prefix, continuation[0]))
        if len(set(continuation[1:])) == 1:
            nonempty_prefix_case = ex.create_sequence(
                _restrict_last_character(prefix, charsets.ALL_CHARACTERS), continuation[1]
            )
        else:
            class_suffix_pairs = zip(self._preceding_classes[1:], continuation[1:], strict=True)
            nonempty_prefix_case = ex.create_alternation(
                *[
                    ex.create_sequence(_restrict_last_character(prefix, charset), suffix)
                    for charset, suffix in class_suffix_pairs
                ]
            )
        return tuple(
            ex.create_alternation(nonempty_prefix_case, suffix)
            if prefix.is_nullable
            else nonempty_prefix_case
            for suffix in continuation
        )

    def _translate_sequence(
        self, nodes: Sequence[_RegexNode], flags: int, continuation: _Continuation
    ) -> _Continuation:
        self._step_count += 1
        if self._step_count > _MAX_TRANSLATION_STEPS:
            raise UnenforceableRegex(
                "an assertion whose repetition exceeds the translation step limit"
            )
        consuming_nodes: list[_RegexNode] = []
        for node in reversed(list(nodes)):
            if next(_iterate_assertions([node], flags), None) is None:
                consuming_nodes.append(node)
            else:
                continuation = self._prepend_expression(
                    self._translate_consuming_nodes(consuming_nodes[::-1], flags), continuation
                )
                continuation = self._translate_asserting_node(node, flags, continuation)
                consuming_nodes = []
        return self._prepend_expression(
            self._translate_consuming_nodes(consuming_nodes[::-1], flags), continuation
        )

    def _translate_asserting_node(
        self, node: _RegexNode, flags: int, continuation: _Continuation
    ) -> _Continuation:
        """Translate `node`, which is or contains an assertion."""
        opcode, argument = node
        if opcode.name == "SUBPATTERN":
            return self._translate_sequence(
                argument[3], _apply_inline_flags(flags, *argument[1:3]), continuation
            )
        if opcode.name == "BRANCH":
            return _merge_continuations(
                *[self._translate_sequence(branch, flags, continuation) for branch in argument[1]]
            )
        if opcode.name in _REPEAT_OPCODES:
            return self._translate_repeat(argument, flags, continuation)
        conditions = self._translate_assertion(node, flags)
        return tuple(
            ex.create_intersection(*pair) for pair in zip(conditions, continuation, strict=True)
        )

    def _translate_assertion(self, assertion: _RegexNode, flags: int) -> _Continuation:
        """Return the condition that `assertion` imposes on the remaining text."""
        opcode, argument = assertion
        lookbehind_charset = self._get_lookbehind_charset(assertion, flags)
        lookbehind_results = [
            bool(charsets.intersect_ranges(charset, lookbehind_charset))
            for charset in self._preceding_classes
        ]
        if opcode.name == "AT":
            return tuple(
                _translate_anchor(
                    argument.name,
                    flags,
                    lookbehind_charset,
                    is_lookbehind_match,
                    is_at_start=index == 0,
                )
                for index, is_lookbehind_match in enumerate(lookbehind_results)
            )
        if argument[0] < 0:
            return tuple(
                ANY_TEXT if is_lookbehind_match == (opcode.name == "ASSERT") else EMPTY_LANGUAGE
                for is_lookbehind_match in lookbehind_results
            )
        if opcode.name == "ASSERT":
            return self._translate_sequence(argument[1], flags, self._create_continuation(ANY_TEXT))
        # Narrowing a character class under a negation would widen the language.
        was_conservative = self._is_conservative
        self._is_conservative = False
        lookahead = self._translate_sequence(
            argument[1], flags, self._create_continuation(ANY_TEXT)
        )
        self._is_conservative = was_conservative
        return tuple(map(ex.create_complement, lookahead))

    def _translate_repeat(
        self, argument: Any, flags: int, continuation: _Continuation
    ) -> _Continuation:
        min_count, max_count, body = argument
        if max_count != re_parser.MAXREPEAT:
            remainder = continuation
            for _ in range(max_count - min_count):
                remainder = _merge_continuations(
                    continuation, self._translate_sequence(body, flags, remainder)
                )
        elif body.getwidth()[0] == 0:
            raise UnenforceableRegex("an assertion in an unbounded group that can match empty text")
        else:
            loops = tuple(
                ex.RecursiveRegex(suffix.is_nullable, EMPTY_LANGUAGE) for suffix in continuation
            )
            loop_bodies = _merge_continuations(
                continuation, self._translate_sequence(body, flags, loops)
            )
            for loop, loop_body in zip(loops, loop_bodies, strict=True):
                loop.item = loop_body
            remainder = loops
        for _ in range(min_count):
            remainder = self._translate_sequence(body, flags, remainder)
        return remainder


def _merge_continuations(*continuations: _Continuation) -> _Continuation:
    return tuple(
        ex.create_alternation(*alternatives) for alternatives in zip(*continuations, strict=True)
    )


def _restrict_last_character(expression: Expr, charset: CharSet) -> Expr:
    """Return an expression for the matches of `expression` that end in a member of `charset`."""
    if charset == charsets.ALL_CHARACTERS and not expression.is_nullable:
        return expression
    return ex.create_intersection(
        expression, ex.create_sequence(ANY_TEXT, ex.create_character_class(charset))
    )


def _translate_anchor(
    anchor_name: str,
    flags: int,
    lookbehind_charset: CharSet,
    is_lookbehind_match: bool,
    is_at_start: bool,
) -> Expr:
    """Return the condition that the anchor imposes on the remaining text.

    `is_lookbehind_match` is True if the preceding character is in `lookbehind_charset`.
    """
    if anchor_name in ("AT_BEGINNING", "AT_BEGINNING_STRING"):
        return ANY_TEXT if is_at_start or is_lookbehind_match else EMPTY_LANGUAGE
    if anchor_name == "AT_END_STRING":
        return EPSILON
    if anchor_name == "AT_END":
        return ex.create_optional(
            ex.create_literal("\n"), ANY_TEXT if flags & re.MULTILINE else EPSILON
        )
    if is_lookbehind_match != (anchor_name == "AT_BOUNDARY"):
        return ex.create_sequence(ex.create_character_class(lookbehind_charset), ANY_TEXT)
    non_word_suffix = ex.create_sequence(
        ex.create_character_class(charsets.invert_ranges(lookbehind_charset)), ANY_TEXT
    )
    # Python versions differ on whether \B matches the empty string.
    return (
        non_word_suffix
        if is_at_start and not re.fullmatch(r"\B", "")
        else ex.create_optional(non_word_suffix)
    )
