"""Serializes a grammar to llguidance's dialect of Lark."""

import json

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.charsets import CharSet
from constrain.compiler.grammar.expressions import Expr
from constrain.compiler.grammar.grammar import START_RULE, Grammar

MAX_UNORDERED_MEMBERS = 64
"""llguidance tracks the members of an unordered list in one 64-bit parameter."""
_MAX_DIRECT_CONJUNCTS = 6
"""Up to this count, `&` is faster than its De Morgan form. Each conjunct can double its cost."""


def to_lark(grammar: Grammar) -> str:
    return _LarkSerializer(grammar).serialize_grammar()


def is_overapproximated(grammar: Grammar) -> bool:
    """Return True if `to_lark` accepts a superset, because a list exceeds the member limit."""
    unordered_lists = (
        node
        for node in ex.collect_nodes(*grammar.rules.values())
        if isinstance(node, ex.UnorderedList)
    )
    return any(
        len(node.required) + len(node.optional) > MAX_UNORDERED_MEMBERS for node in unordered_lists
    )


def _format_code_point(code_point: int) -> str:
    return (
        chr(code_point)
        if code_point < 0x80 and chr(code_point).isalnum()
        else f"\\x{{{code_point:X}}}"
    )


def _format_character_class(ranges: CharSet) -> str:
    body = "".join(
        _format_code_point(low)
        if low == high
        else f"{_format_code_point(low)}-{_format_code_point(high)}"
        for low, high in ranges
    )
    return f"/[{body}]/"


def _format_literal(text: str) -> str:
    if text.isprintable():
        return json.dumps(text, ensure_ascii=False)
    return f"/{''.join(_format_code_point(ord(char)) for char in text)}/"


def _format_quantifier(node: ex.Repeat) -> str:
    shorthand_by_bounds = {(0, 1): "?", (0, None): "*", (1, None): "+"}
    return (
        shorthand_by_bounds.get((node.min_count, node.max_count))
        or f"{{{node.min_count},{node.max_count or ''}}}"
    )


class _LarkSerializer:
    """Emits one definition per compound node, so shared nodes appear once and bodies are flat."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._rule_names = {name: f"r{index}" for index, name in enumerate(grammar.rules)}
        self._terminals: dict[Expr, str] = {}
        self._symbols: dict[Expr, str] = {}
        self._conjunct_counts: dict[Expr, int] = {}
        self._lines: list[str] = []

    def serialize_grammar(self) -> str:
        for name, body in self._grammar.rules.items():
            self._lines.append(f"{self._rule_names[name]}: {self._emit_symbol(body)}")
        return "\n".join([*self._lines, f"start: {self._rule_names[START_RULE]}\n"])

    def _emit_definition(self, prefix: str, body: str) -> str:
        """Define `body` under a unique name that starts with `prefix`, and return the name."""
        name = f"{prefix}{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _emit_terminal(self, node: Expr) -> str:
        """Return the name of the terminal for `node`, defining it on first use."""
        if node not in self._terminals:
            operands = [self._emit_terminal(child) for child in node.children]
            match node:
                case ex.TextLiteral():
                    body = _format_literal(node.text)
                case ex.CharacterClass():
                    body = _format_character_class(node.ranges)
                case ex.Substring():
                    body = f"%regex {json.dumps({'substring_chunks': node.chunks})}"
                case ex.Complement():
                    # llguidance complements over bytes, which would accept invalid UTF-8.
                    body = f"{self._emit_terminal(ex.ANY_TEXT)} & ~{operands[0]}"
                case ex.Intersection() if self._count_conjuncts(node) > _MAX_DIRECT_CONJUNCTS:
                    # llguidance expands the product of an intersection's branches in one step
                    # that no limit interrupts. Under a complement, it expands one state at a time.
                    negated_operands = [
                        self._emit_definition("T", f"~{operand}") for operand in operands
                    ]
                    body = "~" + self._emit_definition("T", " | ".join(negated_operands))
                case _:
                    body = _format_compound_node(node, operands)
            self._terminals[node] = self._emit_definition("T", body)
        return self._terminals[node]

    def _count_conjuncts(self, node: Expr) -> int:
        """Return the maximum number of intersection operands in `node` that are active at once."""
        if node not in self._conjunct_counts:
            child_counts = [self._count_conjuncts(child) for child in node.children]
            is_intersection = isinstance(node, ex.Intersection)
            self._conjunct_counts[node] = (
                sum(child_counts) if is_intersection else max([1, *child_counts])
            )
        return self._conjunct_counts[node]

    def _emit_symbol(self, node: Expr) -> str:
        """Return the symbol for `node` in a parser rule, defining it on first use."""
        if node not in self._symbols:
            match node:
                case ex.RuleReference():
                    symbol = self._rule_names[node.name]
                case ex.TextLiteral() if not node.text:
                    symbol = '""'
                case ex.Lexeme():
                    symbol = self._emit_terminal(node.item)
                case ex.UnorderedList():
                    symbol = self._emit_unordered_list(node)
                case ex.Concatenation() | ex.Alternation() | ex.Repeat():
                    operands = [self._emit_symbol(child) for child in node.children]
                    symbol = self._emit_definition("n", _format_compound_node(node, operands))
                case _:
                    symbol = self._emit_terminal(node)
            self._symbols[node] = symbol
        return self._symbols[node]

    def _emit_unordered_list(self, node: ex.UnorderedList) -> str:
        """Define `node` as a parametric rule with one bit per member, and return its symbol."""
        members = [self._emit_symbol(item) for item in (*node.required, *node.optional)]
        extras = [] if node.extra is ex.EMPTY_LANGUAGE else [self._emit_symbol(node.extra)]
        # Members beyond the limit can occur any number of times. See `is_overapproximated`.
        extras += members[MAX_UNORDERED_MEMBERS:]
        del members[MAX_UNORDERED_MEMBERS:]
        separator = self._emit_symbol(node.separator)
        tail_rule = f"p{len(self._lines)}"
        bit_range = f"[0:{len(members)}]"
        if node.required:
            tail_alternatives = [
                f'"" %if is_ones([0:{min(len(node.required), MAX_UNORDERED_MEMBERS)}])'
            ]
        else:
            tail_alternatives = [
                f'"" %if bit_count_ge({bit_range}, {node.min_count})'
                if node.min_count > 1
                else '""'
            ]
        head_alternatives = ['""'] if node.is_nullable else []
        for bit, member in enumerate(members if node.max_count != 0 else []):
            condition = f"bit_clear({bit})"
            if node.max_count is not None and node.max_count < len(members):
                condition = f"and({condition}, bit_count_lt({bit_range}, {node.max_count}))"
            tail_alternatives.append(
                f"{separator} {member} {tail_rule}::set_bit({bit}) %if {condition}"
            )
            head_alternatives.append(f"{member} {tail_rule}::{1 << bit:#x}")
        tail_alternatives += [f"{separator} {extra} {tail_rule}::_" for extra in extras]
        head_alternatives += [f"{extra} {tail_rule}::0x0" for extra in extras]
        self._lines.append(f"{tail_rule}::_ : {' | '.join(tail_alternatives)}")
        return self._emit_definition("n", " | ".join(head_alternatives))


def _format_compound_node(node: Expr, operands: list[str]) -> str:
    match node:
        case ex.Repeat():
            return f"({operands[0]}){_format_quantifier(node)}"
        case ex.Alternation():
            return " | ".join(operands) or r"/[^\x00-\x{10FFFF}]/"
        case ex.Intersection():
            return " & ".join(operands)
    return " ".join(operands)
