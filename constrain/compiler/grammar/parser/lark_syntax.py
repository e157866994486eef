"""Parses a Lark grammar to rules, if the rules can preserve its semantics.

They cannot if the language depends on greedy terminal matching, or if the grammar uses llguidance's
syntax extensions. Such a grammar is passed as text to llguidance, which also reports its errors.
"""

import ast
import functools
import importlib.resources
import re
from typing import Any

import lark

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.analysis.lexemes import has_greedy_lexeme
from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.grammar.grammar import START_RULE, Grammar
from constrain.compiler.grammar.parser.regexes import translate_regex
from constrain.errors import InvalidConstraint
from constrain.utils.limits import MAX_NESTING_DEPTH, ensure_recursion_limit

_LARK_METAGRAMMAR = r"""
start: (_statement? _NEWLINE)*
_statement: definition | ignore | import_one | import_many
definition: HEAD choice
ignore: "%ignore" choice
import_one: "%import" "common" "." NAME ("->" NAME)?
import_many: "%import" "common" "(" NAME ("," NAME)* ")"
choice: sequence (_BAR sequence)*
sequence: item* _ALIAS?
?item: atom | atom TIMES -> repeated
?atom: NAME | STRING | REGEX | "(" choice ")"
     | "[" choice "]" -> optional
     | STRING ".." STRING -> character_range
HEAD.2: /(?<![^\n])[ \t]*[?!]{0,2}[A-Za-z_][\w-]*(\.-?\d+)?[ \t]*:/
NAME: /[A-Za-z_]\w*(-\w+)*/
STRING: /"([^"\\\n]|\\.)*"i?/
REGEX: /\/(?!\/)([^\/\\\n]|\\.)+\/[imsux]*/
TIMES: /[*+?]|~\s*\d{1,10}(\s*\.\.\s*\d{1,10})?|\{\d{1,10}(,\d{0,10})?\}/
_ALIAS: /->[ \t]*[a-z_]\w*(?=[ \t]*(\n|\||\/\/|#))/
_BAR.2: /(\n([ \t]*((\/\/|#)[^\n]*)?\n)*[ \t]*)?\|/
_NEWLINE: "\n"
%ignore /[ \t]+/
%ignore /(\/\/|#)[^\n]*/
"""
# Equivalents of the terminals that Lark's common.lark defines with lazy quantifiers.
_COMMON_TERMINAL_OVERRIDES = r"""
ESCAPED_STRING: /"([^"\\\n]|\\.)*"/
C_COMMENT: /\/\*([^*]|\*+[^*\/])*\*+\//
"""
_ORDER_DEPENDENT_CONSTRUCT = re.compile(r"[*+?}]\?|\(\?<?[=!]|[$^]")
_PRIORITY = re.compile(r"^([ \t]*[?!]{0,2}\w+)(\.-?\d+)(?=[ \t]*:)", re.MULTILINE)


class _UnsupportedLarkFeature(Exception):
    """The grammar cannot be translated to expressions without changing its language."""


@functools.cache
def _get_parser() -> lark.Lark:
    return lark.Lark(_LARK_METAGRAMMAR, parser="lalr")


@functools.cache
def _load_common_grammar() -> _LarkTranslator:
    text = importlib.resources.files("lark").joinpath("grammars/common.lark").read_text()
    return _LarkTranslator(text + _COMMON_TERMINAL_OVERRIDES, allow_redefinition=True)


def parse_lark(text: str) -> dict[str, Expr] | None:
    """Return the rules in `text`, or None if the grammar must be passed to llguidance as text."""
    try:
        return _LarkTranslator(text).translate_rules()
    except _UnsupportedLarkFeature, lark.UnexpectedInput:
        return None


def convert_to_llguidance(text: str) -> str:
    """Return `text` without priorities, and with ignored text allowed before the first terminal.

    llguidance rejects priorities. They select among parses and do not change the language.
    """
    text = _PRIORITY.sub(lambda match: match[1] + " " * len(match[2]), text)
    if re.search(r"^%ignore", text, re.MULTILINE) and "%llguidance" not in text:
        return f'{text}\n%llguidance {{"allow_initial_skip": true}}\n'
    return text


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


class _LarkTranslator:
    """Translates the rules and terminals of a Lark grammar to expressions."""

    def __init__(self, text: str, allow_redefinition: bool = False) -> None:
        self._definitions: dict[str, Any] = {}
        self._terminals: dict[str, Expr | None] = {}
        self._ignored_nodes: list[Any] = []
        statements: list[Any] = _get_parser().parse(f"{text}\n").children
        for statement in statements:
            children = statement.children
            if statement.data == "definition":
                name = re.sub(r"[\s?!]|[.:].*", "", children[0])
                if name in self._definitions and not allow_redefinition:
                    raise _UnsupportedLarkFeature
                self._definitions[name] = children[1]
            elif statement.data == "ignore":
                self._ignored_nodes.append(children[0])
            elif statement.data == "import_one":
                self._terminals[children[-1]] = _load_common_grammar().resolve_terminal(
                    children[0], 0
                )
            else:
                self._terminals |= {
                    name: _load_common_grammar().resolve_terminal(name, 0) for name in children
                }

    def translate_rules(self) -> dict[str, Expr]:
        if START_RULE not in self._definitions:
            raise _UnsupportedLarkFeature
        ignored_text = ex.create_repeat(
            ex.create_alternation(
                *(self._translate_node(node, 0, None) for node in self._ignored_nodes)
            )
        )
        rules = {
            f"<{name}>": self._translate_node(body, 0, ex.create_lexeme(ignored_text))
            for name, body in self._definitions.items()
            if not _is_terminal(name)
        }
        rules[START_RULE] = ex.create_sequence(
            ex.create_reference(f"<{START_RULE}>"), ex.create_lexeme(ignored_text)
        )
        if has_greedy_lexeme(Grammar(rules), ignored_lexeme=ex.create_lexeme(ignored_text)):
            raise _UnsupportedLarkFeature
        unwrap_lexemes = ex.create_rewriter(
            lambda node: node.item if isinstance(node, ex.Lexeme) else node
        )
        return {name: unwrap_lexemes(body) for name, body in rules.items()}

    def resolve_terminal(self, name: str, depth: int) -> Expr:
        """Return the expression of the terminal `name`, translating it on first use."""
        if name not in self._terminals and name in self._definitions:
            # None marks a translation in progress, to detect a recursive terminal.
            self._terminals[name] = None
            self._terminals[name] = self._translate_node(self._definitions[name], depth, None)
        terminal = self._terminals.get(name)
        if terminal is None:
            raise _UnsupportedLarkFeature
        return terminal

    def _translate_node(self, node: Any, depth: int, ignored_text: Expr | None) -> Expr:
        """Translate `node`, with `ignored_text` before each terminal (None within a terminal)."""
        if isinstance(node, lark.Token) and node.type == "NAME" and not _is_terminal(node):
            if ignored_text is None or node not in self._definitions:
                raise _UnsupportedLarkFeature
            return ex.create_reference(f"<{node}>")
        if isinstance(node, lark.Token) or node.data == "character_range":
            terminal = self._translate_leaf(node, depth)
            return (
                terminal
                if ignored_text is None
                else ex.create_sequence(ignored_text, ex.create_lexeme(terminal))
            )

        depth += node.data == "choice"
        if depth > MAX_NESTING_DEPTH + 1:
            raise InvalidConstraint(
                f"a rule is nested more than {MAX_NESTING_DEPTH} levels deep; "
                "move inner groups to separate rules",
                line=1,
            )
        ensure_recursion_limit(2 * depth)
        if node.data == "repeated":
            item, quantifier = node.children
            return ex.create_repeat(
                self._translate_node(item, depth, ignored_text), *_parse_quantifier(quantifier)
            )
        operands = [self._translate_node(child, depth, ignored_text) for child in node.children]
        return {
            "choice": ex.create_alternation,
            "sequence": ex.create_sequence,
            "optional": ex.create_optional,
        }[node.data](*operands)

    def _translate_leaf(self, node: Any, depth: int) -> Expr:
        if not isinstance(node, lark.Token):
            low, high = map(_parse_string_literal, node.children)
            if len(low) != 1 or len(high) != 1 or low > high:
                raise _UnsupportedLarkFeature
            return ex.create_character_class(((ord(low), ord(high)),))
        if node.type == "NAME":
            return self.resolve_terminal(node, depth)
        if node.type == "REGEX":
            return _translate_regex_literal(node)
        if node.endswith("i"):
            return translate_regex(re.escape(_parse_string_literal(node[:-1])), re.IGNORECASE)
        return ex.create_literal(_parse_string_literal(node))


def _parse_string_literal(literal: str) -> str:
    if re.search(r'\\[^nrtfuUx"]', literal.replace("\\\\", "")):
        raise _UnsupportedLarkFeature
    try:
        return str(ast.literal_eval(literal))
    except SyntaxError, ValueError:
        raise _UnsupportedLarkFeature from None


def _translate_regex_literal(literal: str) -> Expr:
    pattern, _, flags = literal[1:].rpartition("/")
    # llguidance's regexes have set operations and named classes, which `re` parses differently.
    if re.search(r"\\[bBAZ]|\[\[|\[:|&&|--\[", pattern.replace("\\\\", "")):
        raise _UnsupportedLarkFeature
    if _ORDER_DEPENDENT_CONSTRUCT.search(re.sub(r"\\.|\[\^?\]?(?:[^\]\\]|\\.)*\]", "x", pattern)):
        raise _UnsupportedLarkFeature
    try:
        return translate_regex(f"(?{flags}){pattern}" if flags else pattern)
    except InvalidConstraint:
        raise _UnsupportedLarkFeature from None


def _parse_quantifier(quantifier: str) -> tuple[int, int | None]:
    """Return the minimum and maximum counts of `quantifier`. A maximum of None is unbounded."""
    bounds_by_shorthand = {"*": (0, None), "+": (1, None), "?": (0, 1)}
    if quantifier in bounds_by_shorthand:
        return bounds_by_shorthand[quantifier]
    counts = [int(digits) for digits in re.findall(r"\d+", quantifier)]
    return counts[0], None if quantifier.endswith(",}") else counts[-1]
