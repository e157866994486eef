"""Applies residual checks to JSON during generation, as each key or value is completed."""

import json
from typing import NamedTuple

from constrain.compiler.json_schema.codegen.compiler import CompiledSchema, SchemaNode
from constrain.compiler.json_schema.normalize.ir import NormalizedSchema
from constrain.compiler.json_schema.values import HashableJson
from constrain.utils import json_lexer


class ValueRejection(NamedTuple):
    offset: int
    """The byte offset of the end of the rejected value or key."""


class _ContainerFrame(NamedTuple):
    """The parser stack frame of an open object or array."""

    parent: _ContainerFrame | None
    start: int
    alternatives: tuple[NormalizedSchema, ...]
    """The schemas that the container can still match. Empty if none of them requires a check."""
    keys: frozenset[str] | None
    """The keys of an object so far, or None for an array."""
    current_key: str | int | None
    """The key or index of the current value, or None while a key is expected."""
    items: frozenset[HashableJson] = frozenset()
    """The completed items, tracked only for `uniqueItems`."""

    @property
    def has_unique_items(self) -> bool:
        return bool(self.alternatives) and all(
            alternative.has_unique_items for alternative in self.alternatives
        )


class IncrementalValidator(NamedTuple):
    """The immutable validation state after the JSON prefix `text`."""

    schema: CompiledSchema
    text: bytes = b""
    partial_token_offset: int = 0
    """The byte offset at which the incomplete key or scalar starts, if there is one."""
    frame: _ContainerFrame | None = None

    @property
    def is_in_string(self) -> bool:
        return self.text[self.partial_token_offset : self.partial_token_offset + 1] == b'"'

    @property
    def is_in_string_value(self) -> bool:
        return self.is_in_string and (self.frame is None or self.frame.current_key is not None)

    def feed_piece(self, piece: bytes) -> IncrementalValidator | ValueRejection:
        """Return the state after `piece`, or a rejection if it ends an invalid key or value."""
        text = self.text + piece
        frame = self.frame
        if b'"' not in piece and self.is_in_string:
            return IncrementalValidator(self.schema, text, self.partial_token_offset, frame)
        tokens, partial_token_offset = json_lexer.tokenize_json(text, self.partial_token_offset)
        for token in tokens:
            next_frame = self._consume_token(token, frame, text)
            if isinstance(next_frame, ValueRejection):
                return next_frame
            frame = next_frame
        return IncrementalValidator(self.schema, text, partial_token_offset, frame)

    def _consume_token(
        self, token: json_lexer.JsonToken, frame: _ContainerFrame | None, text: bytes
    ) -> _ContainerFrame | ValueRejection | None:
        """Return the frame of the innermost open container after `token`, or a rejection."""
        if token.text in b"[{":
            return self._push_frame(frame, token.start, is_object=token.text == b"{")
        if frame is not None and token.text in b"]}":
            return self._complete_value(frame.parent, text, frame.start, token.end)
        if frame is not None and frame.current_key is None:
            key = json.loads(token.text)
            if frame.keys is None or key in frame.keys:
                return ValueRejection(token.end)
            return frame._replace(keys=frame.keys | {key}, current_key=key)
        return self._complete_value(frame, text, token.start, token.end)

    def validate_completion(self, completion_suffix: bytes = b"") -> ValueRejection | None:
        """Validate `text` plus `completion_suffix` as a complete output. Return None if valid."""
        # The trailing space terminates a number.
        result = self.feed_piece(completion_suffix + b" ")
        return result if isinstance(result, ValueRejection) else None

    def _find_value_nodes(self, frame: _ContainerFrame | None) -> list[SchemaNode | None]:
        """Return the schema node of the current value under each alternative of `frame`."""
        if frame is None:
            return [self.schema.root]
        key = frame.current_key
        assert key is not None
        return [
            self.schema.find_node(alternative.get_member_terms(key))
            for alternative in frame.alternatives
        ]

    def _push_frame(
        self, frame: _ContainerFrame | None, start: int, is_object: bool
    ) -> _ContainerFrame:
        nodes = self._find_value_nodes(frame)
        kind = "object" if is_object else "array"
        alternatives: tuple[NormalizedSchema, ...] = ()
        if all(nodes) and any(node.has_check_in_subtree for node in nodes if node):
            candidates = (
                alternative
                for node in dict.fromkeys(nodes)
                if node
                for alternative in node.alternatives
            )
            alternatives = tuple(candidate for candidate in candidates if candidate.kind == kind)
        if is_object:
            return _ContainerFrame(frame, start, alternatives, keys=frozenset(), current_key=None)
        return _ContainerFrame(frame, start, alternatives, keys=None, current_key=0)

    def _complete_value(
        self, frame: _ContainerFrame | None, text: bytes, start: int, end: int
    ) -> _ContainerFrame | ValueRejection | None:
        """Validate the value in `text[start:end]`, and advance `frame` to its next member."""
        schema = self.schema
        if frame is None:
            is_valid = not schema.is_final_check_required or schema.is_valid(
                schema.root.terms, json.loads(text[:end])
            )
            return None if is_valid else ValueRejection(end)
        alternatives = frame.alternatives
        key = frame.current_key
        assert key is not None
        nodes = self._find_value_nodes(frame)
        if len(set(nodes)) > 1 or any(node is None or node.is_check_required for node in nodes):
            value = json.loads(text[start:end])
            member_terms = [alternative.get_member_terms(key) for alternative in alternatives]
            is_valid_by_terms = {
                terms: schema.is_valid(terms, value) for terms in set(member_terms)
            }
            alternatives = tuple(
                alternative
                for alternative, terms in zip(alternatives, member_terms, strict=True)
                if is_valid_by_terms[terms]
            )
            if not alternatives:
                return ValueRejection(end)
        frame = frame._replace(
            alternatives=alternatives, current_key=key + 1 if isinstance(key, int) else None
        )
        if frame.has_unique_items:
            # At the closing bracket it would be too late to roll back a duplicate item.
            item = HashableJson.from_data(json.loads(text[start:end]))
            if item in frame.items:
                return ValueRejection(end)
            return frame._replace(items=frame.items | {item})
        return frame

    def get_rejection_thresholds(self) -> tuple[int, int | None]:
        """Return the minimum counts of quotes, and of closing brackets, in a rejectable piece.

        A piece can be rejected only if it reaches either count. A bracket count of 0 means that any
        piece that ends a value can be rejected, and None means that no value is checked.
        """
        frame = self.frame
        bracket_count = 0
        while frame is not None and not frame.alternatives:
            frame = frame.parent
            bracket_count = bracket_count + 1
        quote_count = 3 if self.is_in_string else 2
        if self.is_in_string and self.frame is not None and self.frame.current_key is None:
            key_prefix = self.text[self.partial_token_offset + 1 :].decode(errors="ignore")
            if "\\" in key_prefix or any(
                key.startswith(key_prefix) for key in self.frame.keys or ()
            ):
                quote_count = 1
        return quote_count, bracket_count if self.schema.root.has_check_in_subtree else None

    @property
    def is_in_checked_value(self) -> bool:
        """True if a token at the current position can cause a later rejection."""
        frame = self.frame
        while frame is not None:
            nodes = [] if frame.current_key is None else self._find_value_nodes(frame)
            if frame.has_unique_items or any(
                node is None or node.is_check_required for node in nodes
            ):
                return True
            frame = frame.parent
        return self.schema.root.is_check_required
