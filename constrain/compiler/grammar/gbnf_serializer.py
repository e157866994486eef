"""Serializes a grammar to GBNF, the grammar format of llama.cpp and XGrammar."""

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.grammar.grammar import START_RULE, Grammar
from constrain.compiler.grammar.left_recursion import eliminate_left_recursion
from constrain.compiler.grammar.lowering import lower_grammar
from constrain.compiler.grammar.step_budget import limit_compile_steps


def to_gbnf(grammar: Grammar) -> str:
    with limit_compile_steps("constraint", len(ex.collect_nodes(*grammar.rules.values()))):
        return _GbnfSerializer(eliminate_left_recursion(lower_grammar(grammar))).serialize_grammar()


_ESCAPES = str.maketrans({'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def _format_literal(text: str) -> str:
    """Format `text` without `\\u`, or `\\x` outside a class, because llguidance rejects both."""
    quoted_text = f'"{text.translate(_ESCAPES)}"'
    return "(" + quoted_text.replace("\0", r'" [\x00] "') + ")" if "\0" in text else quoted_text


def _format_character_class(node: ex.CharacterClass) -> str:
    # XGrammar parses a digit after a \x escape as part of it, so escape all ASCII bounds or none.
    can_omit_escapes = all(
        code_point >= 0x80 or chr(code_point).isalnum()
        for bounds in node.ranges
        for code_point in bounds
    )

    def format_code_point(code_point: int) -> str:
        return chr(code_point) if can_omit_escapes or code_point >= 0x80 else f"\\x{code_point:02X}"

    return (
        "["
        + "".join("-".join(map(format_code_point, dict.fromkeys(bounds))) for bounds in node.ranges)
        + "]"
    )


def _format_quantifier(node: ex.Repeat) -> str:
    shorthand_by_bounds = {(0, 1): "?", (0, None): "*", (1, None): "+"}
    return (
        shorthand_by_bounds.get((node.min_count, node.max_count))
        or f"{{{node.min_count},{node.max_count or ''}}}"
    )


class _GbnfSerializer:
    """Emits one rule per compound node, so shared nodes appear once and rule bodies are flat."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._rule_names = {name: f"r{index}" for index, name in enumerate(grammar.rules)}
        self._rule_names[START_RULE] = "root"
        self._symbols: dict[Expr, str] = {}
        self._lines: list[str] = []

    def serialize_grammar(self) -> str:
        rules = self._grammar.rules.items()
        rule_lines = [
            f"{self._rule_names[name]} ::= {self._format_body(body)}" for name, body in rules
        ]
        return "\n".join([*rule_lines, *self._lines, ""])

    def _emit_symbol(self, node: Expr) -> str:
        """Return the symbol for `node`, emitting a rule on the first use of a compound node."""
        if isinstance(node, ex.RuleReference | ex.TextLiteral):
            return self._format_body(node)
        if node not in self._symbols:
            body = self._format_body(node)
            self._symbols[node] = f"n{len(self._lines)}"
            self._lines.append(f"{self._symbols[node]} ::= {body}")
        return self._symbols[node]

    def _format_body(self, node: Expr) -> str:
        match node:
            case ex.RuleReference():
                return self._rule_names[node.name]
            case ex.TextLiteral():
                return _format_literal(node.text)
            case ex.CharacterClass():
                return _format_character_class(node)
            case ex.Repeat():
                return self._emit_symbol(node.item) + _format_quantifier(node)
        return (" | " if isinstance(node, ex.Alternation) else " ").join(
            map(self._emit_symbol, node.children)
        )
