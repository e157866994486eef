"""The expression tree to which schemas, regexes and grammars compile.

Construct nodes with the `create_*` functions. They simplify and intern their results, so equal
expressions are the same object and can be compared with `is`.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import cast
from weakref import WeakValueDictionary

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar.charsets import CharSet
from constrain.compiler.grammar.step_budget import consume_steps


@dataclass(eq=False, repr=False)
class Expr:
    is_nullable: bool
    """True if the node matches the empty string without expanding a rule reference."""

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()


@dataclass(eq=False, repr=False)
class TextLiteral(Expr):
    text: str


@dataclass(eq=False, repr=False)
class CharacterClass(Expr):
    ranges: CharSet


@dataclass(eq=False, repr=False)
class RuleReference(Expr):
    name: str


@dataclass(eq=False, repr=False)
class _NaryExpr(Expr):
    items: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.items


class Concatenation(_NaryExpr):
    pass


class Alternation(_NaryExpr):
    pass


class Intersection(_NaryExpr):
    """An intersection of languages. Like `Complement` and `Lexeme`, it has no rule references."""


@dataclass(eq=False, repr=False)
class _UnaryExpr(Expr):
    item: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.item,)


class Complement(_UnaryExpr):
    pass


class Lexeme(_UnaryExpr):
    """A subexpression that llguidance matches in its lexer, which is fast but greedy."""


@dataclass(eq=False, repr=False)
class Repeat(_UnaryExpr):
    min_count: int
    max_count: int | None


class RecursiveRegex(_UnaryExpr):
    """A self-referential regex. `eliminate_recursion` removes it before a grammar is built."""


@dataclass(eq=False, repr=False)
class UnorderedList(Expr):
    """A separated list in any order.

    Each `required` item occurs once, each `optional` item at most once, and `extra` any number of
    times.
    """

    required: tuple[Expr, ...]
    optional: tuple[Expr, ...]
    extra: Expr
    separator: Expr
    min_count: int
    max_count: int | None
    is_started: bool

    @property
    def children(self) -> tuple[Expr, ...]:
        return (*self.required, *self.optional, self.extra, self.separator)


@dataclass(eq=False, repr=False)
class Substring(Expr):
    """A sequence of consecutive `chunks` that starts at one of `start_indexes`."""

    chunks: tuple[str, ...]
    start_indexes: tuple[int, ...] | range


_STEPS_PER_NODE = 10
"""The cost of creating a node, relative to the cost of visiting one."""

_interned_nodes: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def _intern_node[E: Expr](node: E, *key: Hashable) -> E:
    consume_steps(_STEPS_PER_NODE + len(node.children))
    return cast(E, _interned_nodes.setdefault((type(node), *key), node))


EPSILON: Expr = _intern_node(TextLiteral(True, ""), "")
EMPTY_LANGUAGE: Expr = Alternation(False, ())


def create_literal(value: str) -> Expr:
    if not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value):
        return EMPTY_LANGUAGE
    return _intern_node(TextLiteral(not value, value), value)


def create_character_class(ranges: CharSet) -> Expr:
    ranges = charsets.intersect_ranges(ranges, charsets.ALL_CHARACTERS)
    return _intern_node(CharacterClass(False, ranges), ranges) if ranges else EMPTY_LANGUAGE


def create_character_choice(characters: str) -> Expr:
    return create_character_class(charsets.from_characters(characters))


def create_reference(name: str) -> Expr:
    return _intern_node(RuleReference(False, name), name)


def create_sequence(*parts: Expr) -> Expr:
    items: list[Expr] = []
    for part in parts:
        if part is EMPTY_LANGUAGE:
            return EMPTY_LANGUAGE
        # Flatten only short sequences, because nested self-concatenations grow exponentially.
        if isinstance(part, Concatenation) and len(part.items) < 64:
            items += part.items
        elif part is not EPSILON:
            items.append(part)
    if len(items) < 2:
        return items[0] if items else EPSILON
    return _intern_node(
        Concatenation(all(item.is_nullable for item in items), tuple(items)), *items
    )


def _flatten_operands(node_type: type[_NaryExpr], parts: Iterable[Expr]) -> tuple[Expr, ...]:
    operands = (
        item for part in parts for item in (part.items if isinstance(part, node_type) else (part,))
    )
    return tuple(dict.fromkeys(operands))


def create_alternation(*parts: Expr) -> Expr:
    items = _flatten_operands(Alternation, parts)
    if len(items) < 2:
        return items[0] if items else EMPTY_LANGUAGE
    if ANY_TEXT in items:
        return ANY_TEXT
    return _intern_node(
        Alternation(any(item.is_nullable for item in items), items), frozenset(items)
    )


def create_intersection(*parts: Expr) -> Expr:
    items = tuple(item for item in _flatten_operands(Intersection, parts) if item is not ANY_TEXT)
    is_nullable = all(item.is_nullable for item in items)
    if EMPTY_LANGUAGE in items or EPSILON in items:
        return EPSILON if is_nullable else EMPTY_LANGUAGE
    if len(items) < 2:
        return items[0] if items else ANY_TEXT
    return _intern_node(Intersection(is_nullable, items), frozenset(items))


def create_complement(item: Expr) -> Expr:
    if isinstance(item, Complement):
        return item.item
    if item is EMPTY_LANGUAGE or item is ANY_TEXT:
        return ANY_TEXT if item is EMPTY_LANGUAGE else EMPTY_LANGUAGE
    return _intern_node(Complement(not item.is_nullable, item), item)


def create_repeat(item: Expr, min_count: int = 0, max_count: int | None = None) -> Expr:
    if max_count is not None and max_count < min_count:
        return EMPTY_LANGUAGE
    if item is EMPTY_LANGUAGE:
        return EMPTY_LANGUAGE if min_count else EPSILON
    if max_count == 0 or item is EPSILON:
        return EPSILON
    if min_count == max_count == 1:
        return item
    min_count = 0 if item.is_nullable else min_count
    return _intern_node(
        Repeat(min_count == 0, item, min_count, max_count), item, min_count, max_count
    )


def create_optional(*parts: Expr) -> Expr:
    return create_repeat(create_sequence(*parts), 0, 1)


def create_lexeme(item: Expr) -> Expr:
    if item is EMPTY_LANGUAGE or isinstance(item, TextLiteral | CharacterClass | Lexeme):
        return item
    return _intern_node(Lexeme(item.is_nullable, item), item)


def create_unordered_list(
    required: Iterable[Expr],
    optional: Iterable[Expr],
    extra: Expr,
    separator: Expr,
    min_count: int = 0,
    max_count: int | None = None,
    is_started: bool = False,
) -> Expr:
    """Return an `UnorderedList` of `min_count` to `max_count` items.

    If the list has `required` or `extra` items, the only supported bound is `min_count=1`.
    """
    required_items = tuple(required)
    optional_items = tuple(item for item in optional if item is not EMPTY_LANGUAGE)
    if (
        EMPTY_LANGUAGE in required_items
        or (min_count > len(optional_items) and extra is EMPTY_LANGUAGE)
        or (max_count is not None and max_count < min_count)
    ):
        return EMPTY_LANGUAGE
    fields = (required_items, optional_items, extra, separator, min_count, max_count, is_started)
    return _intern_node(UnorderedList(not required_items and not min_count, *fields), *fields)


def create_substring(chunks: Iterable[str]) -> Expr:
    chunk_tuple = tuple(chunks)
    return Substring(True, chunk_tuple, range(len(chunk_tuple)))


ANY_CHAR = create_character_class(charsets.ALL_CHARACTERS)
ANY_TEXT = create_repeat(ANY_CHAR)


def replace_children(node: Expr, children: list[Expr]) -> Expr:
    """Return a node with the type and attributes of `node`, and with `children` as its children."""
    match node:
        case Concatenation():
            return create_sequence(*children)
        case Alternation():
            return create_alternation(*children)
        case Intersection():
            return create_intersection(*children)
        case Complement():
            return create_complement(children[0])
        case Lexeme():
            return create_lexeme(children[0])
        case Repeat():
            return create_repeat(children[0], node.min_count, node.max_count)
        case UnorderedList():
            required_count = len(node.required)
            *members, extra, separator = children
            required_items = members[:required_count]
            optional_items = members[required_count:]
            return create_unordered_list(
                required_items,
                optional_items,
                extra,
                separator,
                node.min_count,
                node.max_count,
                node.is_started,
            )
    return node


def create_rewriter(transform: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """Return a memoized function that applies `transform` to each node of a tree in post-order."""
    cache: dict[Expr, Expr] = {}

    def rewrite_node(node: Expr) -> Expr:
        if node not in cache:
            children = [rewrite_node(child) for child in node.children]
            is_unchanged = children == list(node.children)
            cache[node] = transform(node if is_unchanged else replace_children(node, children))
        return cache[node]

    return rewrite_node


def collect_nodes(*roots: Expr) -> list[Expr]:
    """Return `roots` and their descendants in breadth-first order, without duplicates."""
    visited = dict.fromkeys(roots)
    nodes = list(visited)
    for node in nodes:
        for child in node.children:
            if child not in visited:
                visited[child] = None
                nodes.append(child)
    return nodes


def replace_start_indexes(node: Substring, start_indexes: Iterable[int]) -> Expr:
    return replace(node, start_indexes=tuple(start_indexes))
