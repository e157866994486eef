"""Editing of the turns in a prompt that is available only as tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from constrain.chat import escaping
from constrain.chat.model import ChatModel

_MAX_HEADER_TOKENS = 64
"""The maximum distance from the end of a prompt at which to search for the assistant header."""


class TurnMarkers(NamedTuple):
    """The text that a chat template puts between turns."""

    user_header: str
    """The text from the end of the assistant's content to the start of the user's content."""
    assistant_header: str
    """The text from the end of the user's content to the start of an answer without reasoning."""
    reasoning_header: str
    """The text from the end of the user's content to the output, with reasoning enabled."""


DEFAULT_TURN_MARKERS = TurnMarkers("\n\nUser: ", "\n\nAssistant:\n", "\n\nAssistant:")
"""The markers for a model without a chat template."""


class TurnEditor:
    """A helper that locates and appends turns in a tokenized prompt."""

    def __init__(self, model: ChatModel, markers: TurnMarkers) -> None:
        self._model = model
        self._vocabulary = model.vocabulary
        self.markers = markers

    def _tokenize_marker(self, marker: str) -> list[int]:
        tokens: list[int] = self._vocabulary.derived.get_or_create(
            ("turn marker", marker), lambda: self._model.tokenize(marker, first=False)
        )
        return tokens

    def tokenize_text(self, text: str) -> list[int]:
        """Tokenize `text`, treating special token names as ordinary text."""
        return list(self._vocabulary.spell(text.encode(errors="replace")) or ())

    @property
    def assistant_header(self) -> list[int]:
        return self._tokenize_marker(self.markers.assistant_header)

    def create_user_turn(self, content: str) -> list[int]:
        """Return the tokens that end the assistant's turn, add the user's, and start the next."""
        header = self._tokenize_marker(self.markers.user_header)
        return [*header, *self.tokenize_text(content), *self.assistant_header]

    def find_content_end(self, prompt: Sequence[int]) -> int | None:
        """Return the end of the last turn's content, or None if no assistant's turn follows."""
        pairs = zip(self.markers.assistant_header, self.markers.reasoning_header, strict=False)
        common_pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
        header = "".join(character for character, _ in common_pairs).strip()
        for index in reversed(range(max(len(prompt) - _MAX_HEADER_TOKENS, 0), len(prompt))):
            if header and self._vocabulary.shown(prompt[index:]).lstrip().startswith(header):
                return index
        return None

    def find_content_start(self, prompt: Sequence[int], end: int, max_length: int) -> int | None:
        """Return the start of the user's content that ends at `end`, within `max_length` tokens."""
        header = self._tokenize_marker(self.markers.user_header)
        markup_indexes = [
            i for i, token in enumerate(header) if escaping.is_markup_token(self._vocabulary, token)
        ]
        if not markup_indexes:
            return None
        role_tokens = header[markup_indexes[-1] :]
        for index in reversed(range(max(end - max_length, 0), end)):
            if prompt[index] == role_tokens[0]:
                start = index + len(role_tokens)
                return start if list(prompt[index:start]) == role_tokens else None
        return None
