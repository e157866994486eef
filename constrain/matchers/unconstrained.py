"""The matcher for unconstrained output."""

import numpy as np

from constrain.matchers.base import Matcher
from constrain.matchers.vocabulary import TokenMask, Vocabulary


class UnconstrainedMatcher(Matcher):
    is_unconstrained = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._first_byte = b""

    def compute_token_masks(self) -> tuple[TokenMask, TokenMask | None]:
        return np.ones(len(self.vocabulary), np.bool_), None

    def get_token_piece(self, token: int) -> bytes:
        return self.vocabulary.text_of(token)

    def can_accept_bytes(self, piece: bytes) -> bool:
        return True

    def accept_bytes(self, piece: bytes) -> None:
        self._first_byte = self._first_byte or piece[:1]

    def is_accepting(self) -> bool:
        return True

    @property
    def answer_start(self) -> int:
        return 1 if self.vocabulary.leading_space and self._first_byte == b" " else 0
