"""Parses GBNF, classic BNF and EBNF to grammar rules."""

import functools
import re
from typing import Any, Literal

import lark

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.derivatives import DerivativeCache
from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.grammar.grammar import START_RULE
from constrain.compiler.grammar.parser import syntax_detection
from constrain.errors import InvalidConstraint
from constrain.utils.limits import MAX_NESTING_DEPTH, ensure_recursion_limit

# A rule ends at the head of the next rule, so line breaks are insignificant.
_COMMON_METAGRAMMAR = r"""
start: rule+
rule: HEAD choice END?
choice: sequence ("|" sequence)*
?item: atom | item TIMES -> repeated
TIMES.2: /[*+?]|\{\s*(\d+\s*(,\s*\d*\s*)?|,\s*\d+\s*)\}/
DOT: "."
%ignore /\s+/
%ignore /#[^\n]*/
"""
_GBNF_METAGRAMMAR = r"""
sequence: item*
?atom: NAME | STRING | CLASS | DOT | "(" choice ")"
HEAD.2: /[\w-]+(\s|#[^\n]*\n)*::=/
NAME: /[\w-]+/
STRING: /"([^"\\]|\\.)*"/
CLASS: /\[([^\]\\]|\\.)*\]/
END: ";"
"""
_BNF_METAGRAMMAR = r"""
sequence: (term ","?)*
?term: factor | term MINUS factor -> difference
?factor: item | COUNT item -> counted
MINUS.2: "-"
COUNT.2: /\d+\s*\*(?=\s*[\w"'<({\[])/
SPECIAL.3: /(?<=[\s=,|(])\?\s[^?\n]+\s\?(?=\s*[,;|.)])/
?atom: NAME | STRING | CLASS | DOT | CODE | EPSILON | SPECIAL | "(" choice ")"
     | "[" choice "]" -> optional
     | "{" choice "}" -> zero_or_more
     | STRING _TO STRING -> character_range
HEAD.3: /(<[^<>\n]+>|\w[\w-]*)\s*(::=|:=|=)/
NAME: /<[^<>\n]+>|\w[\w-]*/
STRING: /"([^"\\\n]|\\.)*"|'([^'\\\n]|\\.)*'/
CLASS.2: /\[(?!\s*["'<({\[])(?!\s+\w)([^\]\\\n]|\\.)+\]/
CODE.2: /#x[0-9A-Fa-f]+/
EPSILON.2: "ε"
_TO.2: "..." | ".." | "…"
END: ";"
_COMMENT.2: /\(\*(.|\n)*?\*\)|\/\*(.|\n)*?\*\/|\/\/[^\n]*/
%ignore _COMMENT
"""
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_CHARACTER_PATTERN = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|."


@functools.cache
def _get_parser(syntax: str) -> lark.Lark:
    return lark.Lark(
        _COMMON_METAGRAMMAR + (_GBNF_METAGRAMMAR if syntax == "gbnf" else _BNF_METAGRAMMAR),
        parser="lalr",
        lexer="basic",
    )


def parse_rules(text: str, syntax: Literal["gbnf", "bnf"]) -> dict[str, Expr]:
    """Return the rules in `text`. The start rule is `root` if defined, and otherwise the first.

    Raises:
        InvalidConstraint: `text` is malformed or uses an unsupported construct.
    """
    if syntax == "bnf":
        syntax_detection.reject_abnf(text)
        text = syntax_detection.join_multiword_names(text)
    try:
        tree = _get_parser(syntax).parse(text)
    except lark.UnexpectedCharacters as error:
        hint = " (token references are not supported)" if error.char == "<" else ""
        raise InvalidConstraint(
            f"unexpected {error.char!r} in {syntax.upper()}{hint}",
            line=error.line,
            column=error.column,
        ) from None
    except lark.UnexpectedToken as error:
        description = "end of the grammar" if error.token.type == "$END" else repr(str(error.token))
        raise _create_syntax_error(
            f"unexpected {description} in {syntax.upper()}", error.token
        ) from None
    return _BnfTranslator(tree, syntax).rules


def _create_syntax_error(reason: str, token: lark.Token) -> InvalidConstraint:
    return InvalidConstraint(reason, line=token.line or 1, column=token.column)


def _parse_rule_name(token: lark.Token) -> str:
    match = re.match(r"<[^<>]+>|[\w-]+", token)
    assert match
    # The angle brackets prevent a user's rule "start" from colliding with `START_RULE`.
    return f"<{match[0].strip('<>').strip()}>"


class _BnfTranslator:
    """Translates the parse tree of a GBNF, BNF or EBNF grammar to `rules`."""

    def __init__(self, tree: Any, syntax: str) -> None:
        self._syntax = syntax
        self._rule_names = dict.fromkeys(
            _parse_rule_name(rule.children[0]) for rule in tree.children
        )
        start_name = "<root>" if "<root>" in self._rule_names else next(iter(self._rule_names))
        self.rules = {START_RULE: ex.create_reference(start_name)}
        self._differences: dict[str, tuple[Expr, Expr, lark.Token]] = {}
        self._inlined_bodies: dict[str, Expr] = {}
        if syntax == "bnf":
            _remove_period_terminators(tree.children)
        for rule in tree.children:
            self._head_token, body, *_ = rule.children
            name = _parse_rule_name(self._head_token)
            if name in self.rules and syntax == "gbnf":
                raise _create_syntax_error(
                    f"the rule {name} is defined twice; combine the definitions with |",
                    self._head_token,
                )
            self.rules[name] = ex.create_alternation(
                self.rules.get(name, ex.EMPTY_LANGUAGE), self._translate_node(body, 0)
            )
        for name in self._differences:
            self.rules[name] = self._inline_rules(
                ex.create_reference(name), (), self._differences[name][2]
            )

    def _inline_rules(
        self, root: Expr, rule_stack: tuple[str, ...], minus_token: lark.Token
    ) -> Expr:
        """Return `root` with all rules inlined, as the operands of the `-` operator require."""

        def inline_reference(node: Expr) -> Expr:
            if not isinstance(node, ex.RuleReference):
                return node
            if node.name in rule_stack or len(rule_stack) > MAX_NESTING_DEPTH:
                raise _create_syntax_error(
                    "the operands of '-' cannot reference a recursive rule", minus_token
                )
            if node.name not in self._inlined_bodies:
                inner_stack = (*rule_stack, node.name)
                if node.name in self._differences:
                    operands = self._differences[node.name][:2]
                    body = _create_difference(
                        *(
                            self._inline_rules(operand, inner_stack, minus_token)
                            for operand in operands
                        )
                    )
                else:
                    body = self._inline_rules(self.rules[node.name], inner_stack, minus_token)
                self._inlined_bodies[node.name] = body
            return self._inlined_bodies[node.name]

        return ex.create_rewriter(inline_reference)(root)

    def _translate_node(self, node: Any, depth: int) -> Expr:
        if isinstance(node, lark.Token):
            return self._translate_token(node)
        # A group and its quantifier count as one nesting level.
        has_group_operand = (
            getattr(node.children[0], "data", "") == "choice" if node.children else False
        )
        if node.data in ("choice", "difference") or (
            node.data == "repeated" and not has_group_operand
        ):
            depth += 1
        if depth > MAX_NESTING_DEPTH + 1:
            raise _create_syntax_error(
                f"the rule is nested more than {MAX_NESTING_DEPTH} levels deep; "
                "move inner groups to separate rules",
                self._head_token,
            )
        ensure_recursion_limit(2 * depth)
        if node.data == "repeated":
            return ex.create_repeat(
                self._translate_node(node.children[0], depth), *_parse_quantifier(node.children[1])
            )
        if node.data == "counted":
            count_token, item = node.children
            quantifier = count_token.update(value=f"{{{count_token.rstrip('*').strip()}}}")
            return ex.create_repeat(
                self._translate_node(item, depth), *_parse_quantifier(quantifier)
            )
        if node.data == "difference":
            left, minus_token, right = node.children
            name = f"exception at {minus_token.start_pos}"
            self._differences[name] = (
                self._translate_node(left, depth),
                self._translate_node(right, depth),
                minus_token,
            )
            return ex.create_reference(name)
        if node.data == "character_range":
            low, high = (_unescape_text(token[1:-1], token) for token in node.children)
            return ex.create_character_class((_parse_character_range(low, high, node.children[0]),))
        operands = list(map(functools.partial(self._translate_node, depth=depth), node.children))
        if node.data == "zero_or_more":
            return ex.create_repeat(operands[0])
        create_node = {
            "choice": ex.create_alternation,
            "sequence": ex.create_sequence,
            "optional": ex.create_optional,
        }[node.data]
        return create_node(*operands)

    def _translate_token(self, token: lark.Token) -> Expr:
        match token.type:
            case "NAME":
                if _parse_rule_name(token) not in self._rule_names:
                    raise _create_syntax_error(f"the rule {token} is not defined", token)
                return ex.create_reference(_parse_rule_name(token))
            case "STRING":
                return ex.create_literal(_unescape_text(token[1:-1], token))
            case "CLASS" if (
                self._syntax == "bnf" and f"<{token[1:-1].strip()}>" in self._rule_names
            ):
                return ex.create_optional(ex.create_reference(f"<{token[1:-1].strip()}>"))
            case "CLASS":
                return self._translate_character_class(token)
            case "SPECIAL":
                raise _create_syntax_error(
                    f"the special sequence {token} is not supported; replace it with a rule", token
                )
            case "CODE":
                return ex.create_literal(_decode_code_point(token[2:], token))
        return ex.ANY_CHAR if token.type == "DOT" else ex.EPSILON

    def _translate_character_class(self, token: lark.Token) -> Expr:
        body = token[1:-1]
        if self._syntax == "bnf":
            if re.search(r"""\w\s+["'<(|]|\w,\s""", body):
                raise _create_syntax_error(
                    f"{token} is ambiguous between a character class and an optional group; "
                    "for an optional group, add a space after the [",
                    token,
                )
            body = re.sub(r"#x([0-9A-Fa-f]+)", lambda match: f"\\U{match[1]:0>8}", body)
        range_bounds = re.findall(
            f"({_CHARACTER_PATTERN})(?:-({_CHARACTER_PATTERN}))?", body.removeprefix("^"), re.DOTALL
        )
        charset = charsets.merge_ranges(
            _parse_character_range(
                _unescape_text(low, token), _unescape_text(high or low, token), token
            )
            for low, high in range_bounds
        )
        return ex.create_character_class(
            charsets.invert_ranges(charset) if body.startswith("^") else charset
        )


def _remove_period_terminators(rules: list[Any]) -> None:
    """Remove each trailing `.` from `rules` if it is a terminator, as in Wirth's EBNF.

    A trailing `.` is a terminator if every rule is terminated. Otherwise it is the wildcard.
    """
    last_sequences = [rule.children[1].children[-1].children for rule in rules]
    period_tokens = [
        sequence[-1]
        for rule, sequence in zip(rules, last_sequences, strict=True)
        if len(rule.children) == 2 and sequence[-1:] == ["."] and len(sequence) > 1
    ]
    semicolon_count = sum(len(rule.children) == 3 for rule in rules)
    has_equals_operator = not rules[0].children[0].endswith(":=")
    if len(period_tokens) == len(rules) or (
        has_equals_operator and len(period_tokens) + semicolon_count == len(rules)
    ):
        for sequence in last_sequences:
            if any(
                period_token is last_item
                for period_token in period_tokens
                for last_item in sequence[-1:]
            ):
                sequence.pop()
    elif period_tokens and has_equals_operator:
        reason = "'.' is ambiguous between a rule terminator and a wildcard; terminate every rule"
        raise _create_syntax_error(reason, period_tokens[0])


def _create_difference(left: Expr, right: Expr) -> Expr:
    """Return an expression for the texts that match `left` but not `right`."""
    difference = ex.create_intersection(left, ex.create_complement(right))
    derivatives = DerivativeCache()
    multicharacter_matches = ex.create_intersection(
        left, ex.create_sequence(ex.ANY_CHAR, ex.ANY_CHAR, ex.ANY_TEXT)
    )
    if left.is_nullable or derivatives.find_shortest_match(multicharacter_matches) is not None:
        return difference
    # A character class matches exactly one character, so greedy lexing cannot affect it.
    character_classes = derivatives.get_character_classes(left, right)
    matching_classes = [
        charset
        for charset in character_classes
        if derivatives.is_match(difference, chr(charset[0][0]))
    ]
    return ex.create_character_class(
        charsets.merge_ranges(bounds for charset in matching_classes for bounds in charset)
    )


def _parse_character_range(low: str, high: str, token: lark.Token) -> tuple[int, int]:
    if len(low) != 1 or len(high) != 1 or low > high:
        raise _create_syntax_error(
            f"{low!r} to {high!r} is not a range; use two single characters in ascending order",
            token,
        )
    return ord(low), ord(high)


def _decode_code_point(hex_digits: str, token: lark.Token) -> str:
    if int(hex_digits, 16) > charsets.MAX_CODE_POINT:
        raise _create_syntax_error(
            f"U+{hex_digits} exceeds the maximum code point, U+10FFFF", token
        )
    return chr(int(hex_digits, 16))


def _unescape_text(text: str, token: lark.Token) -> str:
    def unescape_character(match: re.Match[str]) -> str:
        sequence = match[0]
        if len(sequence) > 2:
            return _decode_code_point(sequence[2:], token)
        if len(sequence) == 1 or not sequence[1].isalnum():
            return sequence[-1]
        if sequence[1] not in _ESCAPES:
            raise _create_syntax_error(f"unknown escape sequence {sequence}", token)
        return _ESCAPES[sequence[1]]

    return (
        re.sub(_CHARACTER_PATTERN, unescape_character, text, flags=re.DOTALL)
        if "\\" in text
        else text
    )


def _parse_quantifier(token: lark.Token) -> tuple[int, int | None]:
    """Return the minimum and maximum counts of `token`. A maximum of None is unbounded."""
    if token in ("*", "+", "?"):
        return int(token == "+"), 1 if token == "?" else None
    min_digits, comma, max_digits = (part.strip() for part in token[1:-1].partition(","))
    if max(len(min_digits), len(max_digits)) > 9:
        raise _create_syntax_error(
            f"the repetition count in {token[:30]} has more than 9 digits", token
        )
    min_count = int(min_digits or 0)
    max_count = int(max_digits) if max_digits else None if comma else min_count
    if max_count is not None and max_count < min_count:
        raise _create_syntax_error(f"the quantifier {token} has a minimum above its maximum", token)
    return min_count, max_count
