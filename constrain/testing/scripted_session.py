"""A session whose logits produce a scripted text, as far as the mask allows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from constrain.constraints.json_schema import JsonConstraint
from constrain.constraints.reply import ReplySpec
from constrain.decoding.protocols import Feed
from constrain.errors import InvalidOutput
from constrain.faithfulness.resolution import RESTATEMENT_INSTRUCTION
from constrain.matchers.vocabulary import LogitsArray
from constrain.testing import vocabulary
from constrain.testing.replies import create_restatement, render_reply
from constrain.utils.json_lexer import iterate_leaves

_LOOKAHEAD_BYTES = 200
"""The number of script bytes that are searched for a continuation after a masked token."""
_MAX_PIECE_BYTES = 12


class ReplyScript:
    """The text that a `FakeModel` generates for one request.

    `get_scripted_reply` is called once, when the model first runs. `assistant_header` is the token
    sequence that starts each turn added by answer resolution.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        reply: ReplySpec,
        get_scripted_reply: Callable[[], Any],
        assistant_header: list[int],
    ) -> None:
        self.prompt = list(prompt)
        self.assistant_header = assistant_header
        self._reply = reply
        self._get_scripted_reply = functools.cache(get_scripted_reply)

    @functools.cached_property
    def _text(self) -> bytes:
        return render_reply(self._get_scripted_reply(), self._reply).encode()

    def open_session(self) -> _ScriptedSession:
        return _ScriptedSession(self, self._text)

    def get_turn_text(self, tokens: list[int]) -> bytes:
        """Return the text for the answer resolution turn whose header ends `tokens`."""
        if tokens == self.prompt + self.assistant_header:
            return self._text
        if RESTATEMENT_INSTRUCTION in vocabulary.get_vocabulary().shown(tokens[len(self.prompt) :]):
            return create_restatement(self._get_scripted_reply(), self._reply).encode()
        # The fake model generates no direct answer, so its reply is always the free answer.
        return b""

    def validate_output(self, output: bytes) -> None:
        """Raise `InvalidOutput` if the mask changed the scripted reply into a different `output`.

        A real model would invent a valid value, which would hide an error in the test.
        """
        if self._normalize_output(output) == self._normalize_output(self._text):
            return
        text = self._text.decode()
        try:
            self._reply.constraint.parse(text)
            reason = f"the mask changed it to {output.decode(errors='replace')!r:.200}"
        except InvalidOutput as error:
            reason = str(error)
        raise InvalidOutput(
            f"the fake model's reply {text!r:.200} violates the constraint: {reason}", text
        )

    def _normalize_output(self, text: bytes) -> object:
        """Return `text` without what the mask may change: `OwnWords` values and quote escapes."""
        constraint = self._reply.constraint
        if isinstance(constraint, JsonConstraint) and constraint.has_composed_values:
            return [
                leaf[:2]
                for leaf in iterate_leaves(text)
                if not constraint.is_composed_value(leaf.path)
            ]
        if any(
            reply_constraint.has_composed_values for reply_constraint in self._reply.constraints
        ):
            # Tool call arguments are embedded in markup, so their values cannot be isolated here.
            return None
        return text.strip().replace(b'\\"', b'"')


class _ScriptedSession:
    """A single-slot `Session` that assigns the highest logits to the scripted text."""

    slots = 1
    can_rewind = True
    free_cells = math.inf

    def __init__(self, script: ReplyScript, text: bytes) -> None:
        self._script = script
        self._prompt = script.prompt
        self._text = text
        self._vocabulary = vocabulary.get_vocabulary()
        self._tokens: list[int] = []
        self._remaining_texts: list[memoryview] = []
        """For each token, the part of its turn's text that remains to be generated."""

    def tokens(self, slot: int) -> Sequence[int]:
        return self._tokens

    def truncate(self, slot: int, length: int) -> None:
        del self._tokens[length:]
        del self._remaining_texts[length:]

    def copy(self, source: int, target: int, length: int) -> None:
        raise NotImplementedError("a scripted session has only one slot, so it cannot copy")

    def release(self) -> None:
        """Do nothing, because the session holds no resources."""

    def evaluate(self, feeds: Sequence[Feed]) -> list[list[LogitsArray]]:
        (feed,) = feeds
        for token in feed.tokens:
            self._tokens.append(token)
            self._remaining_texts.append(self._get_remaining_text())
        return [[self._compute_logits(position) for position in feed.outputs]]

    def _get_remaining_text(self) -> memoryview:
        """Return the scripted text that remains after the last token."""
        tokens = self._tokens
        header = self._script.assistant_header
        if tokens[-len(header) :] == header and tokens != self._prompt[: len(tokens)]:
            return memoryview(self._script.get_turn_text(tokens))
        if len(tokens) <= len(self._prompt):
            return memoryview(self._text)
        text = self._remaining_texts[-1]
        piece = self._vocabulary.text_of(tokens[-1])
        index = bytes(text[:_LOOKAHEAD_BYTES]).find(piece)
        return text if index < 0 else text[index + len(piece) :]

    def _compute_logits(self, position: int) -> LogitsArray:
        # Random noise breaks ties, which could otherwise loop forever after a masked token.
        logits = np.random.default_rng(position).random(len(self._vocabulary), np.float32)
        if position + 1 < len(self._prompt):
            logits[self._prompt[position + 1]] = 40
            return logits
        remaining_text = bytes(self._remaining_texts[position][:_LOOKAHEAD_BYTES])
        logits[list(b'"]}')] = 2
        logits[list(self._vocabulary.end_tokens)] = 3 if remaining_text else 40
        for distance, byte in reversed(list(enumerate(remaining_text))):
            # After a masked token, prefer closing the value to filling it with later text.
            base_logit = 10 if chr(byte).isalnum() else 20
            logits[byte] = base_logit - 6 * distance / _LOOKAHEAD_BYTES
        for byte_count in range(1, min(len(remaining_text), _MAX_PIECE_BYTES) + 1):
            if (token := self._vocabulary.token_of.get(remaining_text[:byte_count])) is not None:
                logits[token] = 30 + 10 * byte_count
        return logits
