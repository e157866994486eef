"""A nondeterministic pushdown transducer from an `ArgumentFormat` to JSON.

The transducer has no schema, so it follows every interpretation of the input: 5 can be a number or
a string, and a newline can start the closing tag. An interpretation emits its JSON before it
consumes the corresponding input. The schema can therefore reject it immediately, and no remaining
interpretation is a dead end.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from constrain.matchers.argument_formats.argument_format import ArgumentFormat

type FrameStack = tuple[ArgumentFrame, ...]
"""The frames that remain to be consumed, with the next frame first."""
type FrameTransition = tuple[bytes, FrameStack]
"""The JSON that a frame emits, and the frames that replace it."""

_MAX_INDENTATION_BYTES = 24
"""The whitespace limit, which is sufficient for pretty-printed values."""
_NUMBER_BYTES = b"0123456789.eE+-"
_CONSTANTS = {
    b"true": (b"true", b"True"),
    b"false": (b"false", b"False"),
    b"null": (b"null", b"None"),
}
_ESCAPES = {b"'": b"'", **{bytes([byte]): b"\\%c" % byte for byte in b'"\\/bfnrtu'}}
_NEXT_CHARACTER = re.compile(rb'\\u00[0-7][0-9a-fA-F]|\\[^u]|[^"\\]', re.DOTALL)


def _escape_json_byte(byte: bytes) -> bytes:
    return json.dumps(byte.decode())[1:-1].encode() if byte < b"\x7f" else byte


def _unescape_first_character(json_text: bytes) -> bytes | None:
    """Return the first unescaped byte of JSON string content, or None at the closing quote."""
    match = _NEXT_CHARACTER.match(json_text)
    if match is None or not match[0].startswith(b"\\"):
        return match and match[0]
    return str(json.loads(b'"%s"' % match[0])).encode()


class ArgumentFrame:
    """One stack symbol of the transducer."""

    can_consume_input = True
    """False for a frame that only expands to other frames."""

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        """Yield the transitions that consume no input."""
        return iter(())

    def iterate_byte_transitions(self, byte: bytes) -> Iterator[FrameTransition]:
        return iter(())

    def propose_next_input(self, target_json: bytes) -> bytes | None:
        """Return the next input that leads to emitting `target_json`, or None."""
        return None


@dataclass(frozen=True)
class MarkupFrame(ArgumentFrame):
    """Literal markup, which emits no JSON."""

    text: bytes

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        if not self.text:
            yield b"", ()

    def iterate_byte_transitions(self, byte: bytes) -> Iterator[FrameTransition]:
        if self.text.startswith(byte):
            yield b"", (MarkupFrame(self.text[1:]),)

    def propose_next_input(self, target_json: bytes) -> bytes | None:
        return self.text or None


@dataclass(frozen=True)
class _WhitespaceFrame(ArgumentFrame):
    remaining_byte_count: int = _MAX_INDENTATION_BYTES

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        yield b"", ()

    def iterate_byte_transitions(self, byte: bytes) -> Iterator[FrameTransition]:
        if self.remaining_byte_count and byte in b" \n\t":
            yield b"", (_WhitespaceFrame(self.remaining_byte_count - 1),)


@dataclass(frozen=True)
class _DigitsFrame(ArgumentFrame):
    """The bytes of a number after the first."""

    allowed_bytes: bytes

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        yield b"", ()

    def iterate_byte_transitions(self, byte: bytes) -> Iterator[FrameTransition]:
        if byte in self.allowed_bytes:
            yield byte, (self,)

    def propose_next_input(self, target_json: bytes) -> bytes | None:
        return target_json[:1] if target_json and target_json[:1] in _NUMBER_BYTES else None


@dataclass(frozen=True)
class _KeyFrame(ArgumentFrame):
    """A key without escapes, which ends before `stop_byte`."""

    stop_byte: bytes

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        yield b'": ', ()

    def iterate_byte_transitions(self, byte: bytes) -> Iterator[FrameTransition]:
        if byte != self.stop_byte and byte == _escape_json_byte(byte):
            yield byte, (self,)

    def propose_next_input(self, target_json: bytes) -> bytes | None:
        return _unescape_first_character(target_json)


@dataclass(frozen=True)
class _RawStringFrame(ArgumentFrame):
    """A raw string up to `terminator`, whose leading newline is optional and not content."""

    terminator: bytes
    partial_terminator: bytes = b""
    """The longest suffix of the input that is a prefix of the terminator."""

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        yield b'"', (MarkupFrame(self.terminator),)
        if self.terminator.startswith(b"\n") and self.partial_terminator != b"\n":
            yield b'"', (MarkupFrame(self.terminator[1:]),)

    def iterate_byte_transitions(self, byte: bytes) -> Iterator[FrameTransition]:
        partial_terminator = self.partial_terminator + byte
        tag = self.terminator.strip()
        if partial_terminator.endswith(tag):
            return
        while not (
            self.terminator.startswith(partial_terminator) or tag.startswith(partial_terminator)
        ):
            partial_terminator = partial_terminator[1:]
        yield _escape_json_byte(byte), (_RawStringFrame(self.terminator, partial_terminator),)

    def propose_next_input(self, target_json: bytes) -> bytes | None:
        return _unescape_first_character(target_json)


@dataclass(frozen=True)
class _QuotedStringFrame(ArgumentFrame):
    """A JSON or Python string literal in which newlines may be unescaped."""

    quote: bytes

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        yield b'"', (MarkupFrame(self.quote),)

    def iterate_byte_transitions(self, byte: bytes) -> Iterator[FrameTransition]:
        if byte == b"\\":
            for letter, escape in _ESCAPES.items():
                yield escape, (MarkupFrame(letter), self)
        elif byte != self.quote:
            yield _escape_json_byte(byte), (self,)

    def propose_next_input(self, target_json: bytes) -> bytes | None:
        if target_json.startswith(b"\\"):
            return b"\\"
        return (
            b"\\"
            if target_json[:1] == self.quote == b"'"
            else _unescape_first_character(target_json)
        )


@dataclass(frozen=True)
class _JsonOutputFrame(ArgumentFrame):
    """A frame that emits `json_text` without consuming input."""

    json_text: bytes
    can_consume_input = False

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        yield self.json_text, ()


@dataclass(frozen=True)
class ValueFrame(ArgumentFrame):
    """A value of any type, in JSON or Python literal syntax."""

    raw_quote: bytes
    number_bytes: bytes
    prefix: bytes = b""
    """The markup before the value."""
    allow_string: bool = True
    can_consume_input = False

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        for json_text, literals in _CONSTANTS.items():
            for literal in literals:
                yield json_text, (MarkupFrame(self.prefix + literal),)
        for first_byte in b"0123456789-":
            yield (
                bytes([first_byte]),
                (MarkupFrame(self.prefix + bytes([first_byte])), _DigitsFrame(self.number_bytes)),
            )
        item_frame = ValueFrame(self.raw_quote, self.number_bytes)
        for brackets in (b"[]", b"{}"):
            opening = MarkupFrame(self.prefix + brackets[:1])
            yield (
                brackets[:1],
                (opening, _WhitespaceFrame(), _ItemsFrame(item_frame, brackets[1:], is_first=True)),
            )
        if self.allow_string:
            yield from self.iterate_string_transitions()

    def iterate_string_transitions(self) -> Iterator[FrameTransition]:
        if self.raw_quote:
            yield b'"', (MarkupFrame(self.prefix + self.raw_quote), _RawStringFrame(self.raw_quote))
        else:
            for quote in (b'"', b"'"):
                yield b'"', (MarkupFrame(self.prefix + quote), _QuotedStringFrame(quote))


@dataclass(frozen=True)
class _ItemsFrame(ArgumentFrame):
    """The remaining items of a list or object inside a value."""

    value: ValueFrame
    bracket: bytes
    is_first: bool
    can_consume_input = False

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        if self.is_first:
            yield self.bracket, (MarkupFrame(self.bracket),)
        else:
            yield self.bracket, (_WhitespaceFrame(), MarkupFrame(self.bracket))
        comma, separator_frames = (
            (b"", ()) if self.is_first else (b", ", (MarkupFrame(b","), _WhitespaceFrame()))
        )
        remaining_frames = (self.value, replace(self, is_first=False))
        if self.bracket == b"]":
            yield comma, (*separator_frames, *remaining_frames)
        elif self.value.raw_quote:
            yield (
                comma + b'"',
                (*separator_frames, _KeyFrame(b":"), MarkupFrame(b":"), *remaining_frames),
            )
        else:
            colon_frames = (_JsonOutputFrame(b": "), MarkupFrame(b":"), _WhitespaceFrame())
            for quote, key_frames in self.value.iterate_string_transitions():
                yield (
                    comma + quote,
                    (*separator_frames, *key_frames, *colon_frames, *remaining_frames),
                )


def _split_member_template(template: str) -> list[bytes]:
    """Return the markup before the key, between the key and the value, and after the value."""
    return [part.encode() for part in re.split(r"\$key|\$value", template)]


@dataclass(frozen=True)
class _MembersFrame(ArgumentFrame):
    """The remaining top-level arguments."""

    argument_format: ArgumentFormat
    number_bytes: bytes
    is_first: bool
    pending_markup: bytes = b""
    """The unconsumed markup of the previous member."""
    can_consume_input = False

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        argument_format = self.argument_format
        yield b"}", (MarkupFrame(self.pending_markup + argument_format.terminator.encode()),)
        before_key, after_key, _ = _split_member_template(argument_format.member_templates[0])
        separator = b"" if self.is_first else argument_format.separator.encode()
        opening = b'"' if self.is_first else b', "'
        member_frames = (
            _KeyFrame(after_key[:1]),
            _MemberValueFrame(argument_format, self.number_bytes),
        )
        # Models add or omit the space after a comma, so accept both.
        comma_variants = [b",", b", "] if separator.startswith(b",") else []
        for separator_variant in dict.fromkeys([separator, *comma_variants]):
            yield (
                opening,
                (MarkupFrame(self.pending_markup + separator_variant + before_key), *member_frames),
            )


@dataclass(frozen=True)
class _MemberValueFrame(ArgumentFrame):
    """The value of one top-level argument, with its surrounding markup."""

    argument_format: ArgumentFormat
    number_bytes: bytes
    can_consume_input = False

    def iterate_epsilon_transitions(self) -> Iterator[FrameTransition]:
        """Yield typed values before raw strings, so that ambiguous `null` is not a string."""
        argument_format = self.argument_format
        members_frame = _MembersFrame(argument_format, self.number_bytes, is_first=False)
        for _, value_prefix, terminator in map(
            _split_member_template, argument_format.member_templates
        ):
            quote = argument_format.raw_quote.encode()
            value = ValueFrame(
                quote, self.number_bytes, value_prefix, not argument_format.raw_member_templates
            )
            for terminator_variant in dict.fromkeys([terminator, terminator.removeprefix(b"\n")]):
                yield b"", (value, replace(members_frame, pending_markup=terminator_variant))
        for _, value_prefix, terminator in map(
            _split_member_template, argument_format.raw_member_templates
        ):
            yield b'"', (MarkupFrame(value_prefix), _RawStringFrame(terminator), members_frame)


def create_initial_transition(
    argument_format: ArgumentFormat, allow_number_separators: bool
) -> FrameTransition:
    """Return the transition that starts the arguments.

    With `allow_number_separators`, a number such as 2,480 is accepted, although the emitted JSON is
    invalid.
    """
    number_bytes = _NUMBER_BYTES + b",:/" * allow_number_separators
    return b"{", (_MembersFrame(argument_format, number_bytes, is_first=True),)
