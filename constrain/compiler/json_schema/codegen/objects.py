"""Compiles a normalized object schema to a grammar fragment."""

from collections.abc import Iterator
from typing import NamedTuple

from constrain.compiler.grammar import expressions as ex
from constrain.compiler.grammar.expressions import EMPTY_LANGUAGE, EPSILON, Expr
from constrain.compiler.grammar.lark_serializer import MAX_UNORDERED_MEMBERS
from constrain.compiler.json_schema.codegen import strings
from constrain.compiler.json_schema.codegen.containers import (
    MAX_AUTOMATON_STATES,
    CodegenContext,
    GrammarFragment,
    compile_automaton,
    select_candidate_checks,
)
from constrain.compiler.json_schema.normalize.ir import (
    FALSE_TERM,
    NormalizedSchema,
    ResidualCheck,
    Terms,
    simplify_terms,
)
from constrain.compiler.json_schema.parser import patterns

_MAX_KEY_CLASSES = 24
"""Each pattern can double the key classes. Above this, `patternProperties` is a residual check."""


class _ObjectState(NamedTuple):
    next_key_index: int
    """The index of the first named key that can still occur."""
    member_count: int
    """The number of generated members."""
    is_after_skipped_key: bool
    """True if an optional key was skipped and no member has been generated since."""


def compile_object(context: CodegenContext, schema: NormalizedSchema) -> GrammarFragment:
    return _ObjectCompiler(context, schema).compile_fragment()


class _ObjectCompiler:
    """Compiles an object's members to an unordered list, or to an automaton over ordered keys."""

    def __init__(self, context: CodegenContext, schema: NormalizedSchema) -> None:
        self._context = context
        self._schema = schema
        self._layout = context.layout
        self._comma = context.layout.compile_separator(",")
        self._residual_checks: list[ResidualCheck] = []
        self._is_check_required = False
        self._has_untracked_keys = False
        self._key_language, enum_keys, is_exact = context.compile_key_language(
            schema.property_name_terms
        )
        if not is_exact:
            self._add_residual_checks("propertyNames")
        declarations = [members for members in schema.members if members.declared_by]
        self._declared_keys = dict.fromkeys(
            key for members in declarations for key in members.term_by_key
        )
        self._is_closed = (
            not self._layout.extra_keys
            and any(
                "properties" in members.declared_by.keywords
                for members in declarations
                if members.declared_by
            )
            and not any(members.additional_term for members in declarations)
            and schema.min_size <= len(self._declared_keys.keys() | set(schema.required_keys))
        )
        referenced_keys = [key for members in schema.members for key in members.term_by_key]
        if enum_keys is not None and len(enum_keys) <= MAX_UNORDERED_MEMBERS // 2:
            referenced_keys += enum_keys
        self._named_keys = dict.fromkeys(
            [*self._declared_keys, *schema.required_keys, *referenced_keys]
        )

    def _add_residual_checks(self, *keywords: str) -> None:
        self._is_check_required = True
        self._residual_checks += select_candidate_checks(self._schema, *keywords)

    def _compile_key_value_pair(self, key: Expr, terms: Terms) -> Expr:
        if terms == (FALSE_TERM,):
            return EMPTY_LANGUAGE
        return ex.create_sequence(
            ex.create_lexeme(key),
            self._layout.compile_separator(":"),
            self._context.reference_value_rule(terms),
        )

    def _compile_named_member(self, key: str) -> Expr:
        is_declared_or_required = key in self._declared_keys or key in self._schema.required_keys
        if self._is_closed and not is_declared_or_required and not self._has_matching_pattern(key):
            return EMPTY_LANGUAGE
        if not self._context.derivatives.is_match(self._key_language, key):
            return EMPTY_LANGUAGE
        return self._compile_key_value_pair(
            strings.compile_string_literal(key), self._schema.get_member_terms(key)
        )

    def _has_matching_pattern(self, key: str) -> bool:
        key_patterns = (
            pattern for members in self._schema.members for pattern in members.term_by_pattern
        )
        return any(patterns.has_match(pattern, key) for pattern in key_patterns)

    def _partition_keys(self, key_language: Expr) -> list[tuple[Expr, frozenset[str]]] | None:
        """Partition `key_language` by the set of `patternProperties` patterns that a key matches.

        Return None if a pattern is unenforceable or there are too many classes.
        """
        key_classes = [(key_language, frozenset[str]())]
        for pattern in dict.fromkeys(
            pattern for members in self._schema.members for pattern in members.term_by_pattern
        ):
            conservative_language = patterns.compile_pattern(pattern)
            full_language = patterns.compile_pattern(pattern, False)
            if (
                conservative_language is None
                or full_language is None
                or len(key_classes) > _MAX_KEY_CLASSES
            ):
                return None
            refined_classes = [
                (
                    ex.create_intersection(language, conservative_language),
                    matched_patterns | {pattern},
                )
                for language, matched_patterns in key_classes
            ]
            refined_classes += [
                (
                    ex.create_intersection(language, ex.create_complement(full_language)),
                    matched_patterns,
                )
                for language, matched_patterns in key_classes
            ]
            find_shortest_match = self._context.derivatives.find_shortest_match
            key_classes = [
                (language, matched_patterns)
                for language, matched_patterns in refined_classes
                if find_shortest_match(language) is not None
            ]
        return key_classes

    def _compile_extra_member(self) -> Expr:
        """Return an expression for one member whose key is not in `_named_keys`."""
        member_schemas = self._schema.members
        if any(
            not members.term_by_pattern
            and members.additional_term
            and simplify_terms([members.additional_term]) == (FALSE_TERM,)
            for members in member_schemas
        ):
            return EMPTY_LANGUAGE
        key_language = ex.create_intersection(
            self._key_language, strings.exclude_strings(self._named_keys)
        )
        if self._context.derivatives.find_shortest_match(key_language) is None:
            return EMPTY_LANGUAGE
        key_classes = self._partition_keys(key_language)
        if key_classes is None:
            self._add_residual_checks("patternProperties")
            unconditional_terms = simplify_terms(
                members.additional_term
                for members in member_schemas
                if members.additional_term and not members.term_by_pattern
            )
            return self._compile_key_value_pair(
                strings.encode_language(key_language), unconditional_terms
            )
        alternatives = []
        for key_language, matched_patterns in key_classes:
            terms = []
            for members in member_schemas:
                pattern_terms = [
                    term
                    for pattern, term in members.term_by_pattern.items()
                    if pattern in matched_patterns
                ]
                terms += pattern_terms or (
                    [members.additional_term] if members.additional_term else []
                )
            if matched_patterns or not self._is_closed:
                alternatives.append(
                    self._compile_key_value_pair(
                        strings.encode_language(key_language), simplify_terms(terms)
                    )
                )
        return ex.create_alternation(*alternatives)

    def compile_fragment(self) -> GrammarFragment:
        schema = self._schema
        extra_member = self._compile_extra_member()
        member_by_key = {key: self._compile_named_member(key) for key in self._named_keys}
        required_keys = set(schema.required_keys)
        member_by_key = {
            key: member
            for key, member in member_by_key.items()
            if member is not EMPTY_LANGUAGE or key in required_keys
        }
        has_too_many_keys = schema.max_size is not None and len(required_keys) > schema.max_size
        has_too_few_keys = extra_member is EMPTY_LANGUAGE and len(member_by_key) < schema.min_size
        if has_too_many_keys or has_too_few_keys:
            return GrammarFragment(EMPTY_LANGUAGE, [])
        min_count = schema.min_size if schema.min_size > len(required_keys) else 0
        max_count = schema.max_size
        if (
            max_count is not None
            and extra_member is EMPTY_LANGUAGE
            and max_count >= len(member_by_key)
        ):
            max_count = None
        if self._layout.key_order == "any" or self._is_key_order_undefined(
            member_by_key, min_count, max_count
        ):
            member_list = self._compile_unordered_members(
                member_by_key, extra_member, min_count, max_count
            )
        else:
            member_list = self._compile_ordered_members(
                member_by_key, extra_member, min_count, max_count
            )
        expression = self._layout.compile_container(
            "{}", member_list, not required_keys and not min_count
        )
        can_repeat_keys = (
            extra_member is not EMPTY_LANGUAGE
            or self._is_check_required
            or self._has_untracked_keys
        )
        return GrammarFragment(
            expression, self._residual_checks, self._is_check_required, can_repeat_keys
        )

    def _is_key_order_undefined(
        self, member_by_key: dict[str, Expr], min_count: int, max_count: int | None
    ) -> bool:
        """Return True if the keys must be accepted in any order, despite `key_order="declared"`.

        With `extra_keys`, keys from several subschemas have no single declared order.
        """
        source_count = sum(
            bool(members.declared_by and members.term_by_key) for members in self._schema.members
        )
        has_multiple_sources = (
            source_count > 1 or not member_by_key.keys() <= self._declared_keys.keys()
        )
        can_track_keys = (
            len(member_by_key) <= MAX_UNORDERED_MEMBERS and not min_count and max_count is None
        )
        return self._layout.extra_keys and has_multiple_sources and can_track_keys

    def _compile_unordered_members(
        self,
        member_by_key: dict[str, Expr],
        extra_member: Expr,
        min_count: int,
        max_count: int | None,
    ) -> Expr:
        required_members = [
            member for key, member in member_by_key.items() if key in self._schema.required_keys
        ]
        optional_members = [
            member for key, member in member_by_key.items() if key not in self._schema.required_keys
        ]
        if len(member_by_key) > MAX_UNORDERED_MEMBERS:
            # llguidance cannot track this many members, so the validator rejects duplicate keys.
            self._has_untracked_keys = True
            extra_member = ex.create_alternation(extra_member, *optional_members)
            optional_members = []
        if not required_members and extra_member is EMPTY_LANGUAGE:
            return ex.create_unordered_list(
                (), optional_members, extra_member, self._comma, max(min_count, 1), max_count
            )
        if min_count > 1 or (min_count and required_members) or max_count is not None:
            self._add_residual_checks("minProperties", "maxProperties")
        return ex.create_unordered_list(
            required_members, optional_members, extra_member, self._comma, int(not required_members)
        )

    def _compile_ordered_members(
        self,
        member_by_key: dict[str, Expr],
        extra_member: Expr,
        min_count: int,
        max_count: int | None,
    ) -> Expr:
        keys = list(member_by_key)
        required_keys = set(self._schema.required_keys)
        if (
            max(min_count, max_count or 0) > 1
            and (len(keys) + 1) * max(min_count, max_count or 0) > MAX_AUTOMATON_STATES
        ):
            self._add_residual_checks("minProperties", "maxProperties")
            min_count = min(min_count, 1)
            max_count = None
        max_tracked_members = max(min_count, max_count or 0, 1)

        allow_interleaving = self._layout.extra_keys

        def iterate_transitions(state: _ObjectState) -> Iterator[tuple[Expr, _ObjectState | None]]:
            separator = self._comma if state.member_count else EPSILON
            if max_count is not None and state.member_count >= max_count:
                separator = EMPTY_LANGUAGE
            next_member_count = min(state.member_count + 1, max_tracked_members)
            is_after_named_keys = state.next_key_index == len(keys)
            # Allow an extra key at only one point in a run of optional keys, to avoid ambiguity.
            allow_extra_member = (
                not state.is_after_skipped_key if allow_interleaving else is_after_named_keys
            )
            if allow_extra_member:
                yield (
                    ex.create_sequence(separator, extra_member),
                    _ObjectState(state.next_key_index, next_member_count, False),
                )
            if is_after_named_keys:
                if state.member_count >= max(min_count, 1):
                    yield EPSILON, None
                return
            key = keys[state.next_key_index]
            yield (
                ex.create_sequence(separator, member_by_key[key]),
                _ObjectState(state.next_key_index + 1, next_member_count, False),
            )
            if key not in required_keys:
                has_extra_transition = allow_interleaving and extra_member is not EMPTY_LANGUAGE
                yield (
                    EPSILON,
                    _ObjectState(
                        state.next_key_index + 1, state.member_count, has_extra_transition
                    ),
                )

        return compile_automaton(self._context, _ObjectState(0, 0, False), iterate_transitions)
