"""Records of the decoding steps at which the mask forbade the model's top token."""

from typing import NamedTuple

import numpy as np

from constrain.decoding.masking import mask_logits
from constrain.matchers.base import ActiveSegment, Matcher
from constrain.matchers.probability_redistribution import ProbabilityRedistributor
from constrain.matchers.vocabulary import LogitsArray

MIN_RETAINED_PROBABILITY = 0.35
"""A higher threshold reports more distorted values, and also more false positives."""


class MaskedTopToken(NamedTuple):
    """The model's top token at a step where the mask forbids it."""

    token: int | None
    """None if the token would have replaced the prompt's last token during token healing."""
    piece: bytes
    """The token's bytes, which are empty for an end token."""
    probability: float
    """The token's probability before masking."""
    allowed_probability: float
    """The total probability of all allowed tokens before masking."""


class MaskedStep(NamedTuple):
    """A decoding step at which the mask forbade the model's top token."""

    step_index: int
    pointer: str
    """The JSON pointer of the `ActiveSegment`."""
    offset: int
    """The byte offset in that segment at which the step's token starts."""
    retained_probability: float
    is_list_resized: bool = False
    top_token: MaskedTopToken | None = None


class DecodingPosition(NamedTuple):
    """The state of an output before its next token."""

    matcher: Matcher
    data: bytes
    step_index: int
    end_tokens: list[int]
    is_json_answer: bool

    def redistribute_probability(
        self, logits: LogitsArray, masked_logits: LogitsArray
    ) -> tuple[MaskedStep, ...]:
        """Move the probability of forbidden tokens to their allowed equivalents, in place.

        Return a `MaskedStep` if `masked_logits` forbids the top token, otherwise an empty tuple.
        """
        token = int(logits.argmax())
        if masked_logits[token] > -np.inf or not np.isfinite(logits[token]):
            return ()
        segment = self.matcher.get_active_segment()
        if segment is None:
            return ()
        segment_text = self.data[segment.start :]
        redistributor = ProbabilityRedistributor(
            self.matcher, segment_text, masked_logits, self.get_end_tokens_in_range(logits)
        )
        redistribution = redistributor.redistribute_probability(
            logits, self._is_json_segment(segment)
        )
        top_token = self._create_top_token(
            token, segment, redistribution.top_token_probability, redistribution.allowed_probability
        )
        location = (self.step_index, segment.pointer, len(segment_text))
        return (
            MaskedStep(
                *location,
                redistribution.retained_probability,
                redistribution.is_list_resized,
                top_token,
            ),
        )

    def find_masked_steps(self, logits: LogitsArray) -> tuple[MaskedStep, ...]:
        """Return the masked steps that masking `logits` would record."""
        _, masked_logits = mask_logits(self.matcher, logits, self.get_end_tokens_in_range(logits))
        return self.redistribute_probability(logits, masked_logits)

    def find_formatting_only_steps(self, token: int) -> tuple[MaskedStep, ...] | None:
        """Return the masked steps for the top token `token`, without computing a mask.

        Return None unless `token` differs from an allowed token only in formatting.
        """
        segment = self.matcher.get_active_segment()
        if segment is None:
            return ()
        segment_text = self.data[segment.start :]
        redistributor = ProbabilityRedistributor(
            self.matcher, segment_text, np.empty(0, np.float32), self.end_tokens
        )
        if not redistributor.has_allowed_equivalent(token, self._is_json_segment(segment)):
            return None
        top_token = self._create_top_token(token, segment, probability=1.0, allowed_probability=0.0)
        return (
            MaskedStep(
                self.step_index, segment.pointer, len(segment_text), 1.0, top_token=top_token
            ),
        )

    def get_end_tokens_in_range(self, logits: LogitsArray) -> list[int]:
        return [token for token in self.end_tokens if token < len(logits)]

    def _create_top_token(
        self, token: int, segment: ActiveSegment, probability: float, allowed_probability: float
    ) -> MaskedTopToken | None:
        vocabulary = self.matcher.vocabulary
        piece = vocabulary.text_of(token)
        if not piece and segment.has_argument_format and token not in self.end_tokens:
            # The closing tag of an argument value may be a special token.
            special_piece = vocabulary.pieces[token] if token < len(vocabulary) else b""
            return MaskedTopToken(token, special_piece, probability, allowed_probability)
        # The matcher allows only one tokenization of forced text.
        is_alternative_tokenization = bool(piece) and self.matcher.can_accept_bytes(piece)
        if is_alternative_tokenization or not (piece or token in self.end_tokens):
            return None
        return MaskedTopToken(token, piece, probability, allowed_probability)

    def _is_json_segment(self, segment: ActiveSegment) -> bool:
        if segment.pointer:
            return segment.pointer.endswith("/arguments") and not segment.has_argument_format
        return self.is_json_answer
