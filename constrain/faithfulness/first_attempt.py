"""Decides from the logits whether the answer to the unchanged prompt requires resolution."""

from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.logits import Logits
from constrain.decoding.masked_steps import MaskedStep
from constrain.faithfulness.resolution import MIN_CONFIDENT_PROBABILITY
from constrain.faithfulness.token_probability import get_local_token_probability

_VERIFIED_TOKEN_COUNT = 8
"""Forced tokens are verified, and a stream is buffered, for this many tokens of an answer."""
_MIN_CONTINUATION_PROBABILITY = 0.1
"""A raw completion that retains this much at its first unforced token needs no resolution."""
_MIN_ANSWER_PROBABILITY = 0.05
"""A raw completion whose top token is less probable than this has no answer to preserve."""


class FirstAttempt:
    """Monitors an answer under the mask, until it can no longer be rolled back.

    Args:
        cursor: The output's cursor. Call `update_from_cursor` after each of its tokens.
        is_chat: False for a raw completion, of which only the first unforced token is checked.
        force_resolution: True for `answer_first=True`.
        is_direct_answer: True if the prompt describes the constraint. A low probability then also
            triggers resolution, unless the model has generated reasoning.
    """

    def __init__(
        self, cursor: ReplyCursor, *, is_chat: bool, force_resolution: bool, is_direct_answer: bool
    ) -> None:
        self._cursor = cursor
        self.is_chat = is_chat
        self._should_verify_all_steps = is_chat or force_resolution
        # Forced text may be a clause that the model would not have generated.
        self._is_grammar = cursor.reply.constraint.grammar_text is not None
        self._is_wrapped = cursor.reply.constraint.wrapped_scalar is not None
        self.force_resolution = force_resolution
        self._is_direct_answer = is_direct_answer
        self._probability = 1.0
        self.is_streamed = False
        self.start: ReplyCursor | None = None
        """The cursor at the start of the answer, or None outside the answer."""
        self.is_committed = False
        self.update_from_cursor()

    @property
    def is_uncertain(self) -> bool:
        return self._probability < MIN_CONFIDENT_PROBABILITY

    @property
    def should_verify_forced_tokens(self) -> bool:
        if self.start is None or not self._should_verify_all_steps:
            return False
        if self._is_wrapped:
            return self._token_count == 0
        return self._is_grammar or self._token_count < _VERIFIED_TOKEN_COUNT

    @property
    def verified_tokens(self) -> list[int]:
        """The leading answer tokens that the model would also have generated without the mask."""
        assert self.start is not None
        tokens = (
            self._cursor.tokens[len(self.start.tokens) :] if self._should_verify_all_steps else []
        )
        return tokens if self._is_grammar else tokens[:_VERIFIED_TOKEN_COUNT]

    @property
    def _token_count(self) -> int:
        return 0 if self.start is None else len(self._cursor.tokens) - len(self.start.tokens)

    def update_from_cursor(self) -> None:
        cursor = self._cursor
        segment = cursor.matcher.get_active_segment()
        if segment is None or segment.pointer:
            self.start = None
        elif segment.start >= len(cursor.data):
            self.start = cursor.fork()
        elif (
            self.start is None
            or cursor.steered
            or (self._is_wrapped and not self._is_direct_answer)
        ):
            self.is_committed = True
        else:
            self.is_committed |= self.is_streamed and self._token_count >= _VERIFIED_TOKEN_COUNT

    def check_top_token(self, top_token: int, logits: Logits) -> bool:
        """Return True if `top_token` and `logits` show that the answer requires resolution."""
        cursor = self._cursor
        if self.start is None:
            return False
        if not self._should_verify_all_steps:
            if cursor.forced() is not None:
                return False
            self.is_committed = True
            if cursor.allows(top_token):
                return False
            return any(
                map(
                    self.check_first_masked_step,
                    cursor.position.find_masked_steps(logits.to_array()),
                )
            )
        if not cursor.allows(top_token):
            # A code fence or whitespace still leads to JSON. Other changes count as distortions.
            is_prose = cursor.vocabulary.text_of(top_token).lstrip()[:1].isalpha()
            if is_prose and self._is_direct_answer and self._token_count and not cursor.forced():
                # The model would generate null, or a word that is not an allowed value.
                self._probability = 0.0
            is_prose_start = is_prose and self._token_count == 0
            return not self._is_wrapped or is_prose_start or self.is_uncertain
        if self.force_resolution:
            return self._is_answer_start(top_token)
        if self._is_direct_answer and cursor.forced() is None and not self.has_reasoning():
            vocabulary = cursor.vocabulary
            self._probability *= get_local_token_probability(
                vocabulary, top_token, logits.to_array()
            )
        return self.is_uncertain

    def has_reasoning(self) -> bool:
        return bool((self._cursor.reasoning() or b"").strip())

    def check_first_masked_step(self, masked_step: MaskedStep) -> bool:
        """Return True if the mask retained almost no probability at a completion's first step."""
        top_token = masked_step.top_token
        if top_token is None or top_token.probability < _MIN_ANSWER_PROBABILITY:
            return False
        # A lowercase word continues the last sentence of the prompt.
        is_mid_sentence = top_token.piece.decode(errors="ignore").lstrip()[:1].islower()
        self.is_committed |= is_mid_sentence
        return (
            not is_mid_sentence and masked_step.retained_probability < _MIN_CONTINUATION_PROBABILITY
        )

    def _is_answer_start(self, token: int) -> bool:
        cursor = self._cursor.fork()
        cursor.accept_token(token)
        return bool(cursor.answer)
