"""Verification of jump-forward tokens, which are accepted before their logits are computed."""

from typing import NamedTuple

from constrain.decoding.constrained_sampler import ConstrainedSampler
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.logits import Logits
from constrain.decoding.masked_steps import MaskedStep


class JumpForwardStep(NamedTuple):
    """A forced token whose logits have not been checked yet."""

    position: int
    """The sequence position of the last token before the forced token."""
    token: int
    cursor_before: ReplyCursor

    def find_masked_steps(self, logits: Logits) -> tuple[MaskedStep, ...]:
        """Return the masked steps that sampling would have recorded for `logits`.

        The full row is read only if the top token differs by more than formatting.
        """
        if logits.top_token is None or logits.top_token == self.token:
            return ()
        formatting_steps = self.cursor_before.position.find_formatting_only_steps(logits.top_token)
        return (
            self.cursor_before.position.find_masked_steps(logits.to_array())
            if formatting_steps is None
            else formatting_steps
        )


class JumpForwardVerifier:
    """Records the masked steps of forced tokens in `sampler.cursor`, once their logits exist."""

    def __init__(self, sampler: ConstrainedSampler) -> None:
        self._sampler = sampler
        self.pending_jumps: list[JumpForwardStep] = []
        """The unverified jumps, in sequence order."""

    def verify_jumps(self, logits_by_position: dict[int, Logits], valid_length: int) -> None:
        """Verify the pending jumps that have logits and a position below `valid_length`."""
        sampler = self._sampler
        while self.pending_jumps:
            jump = self.pending_jumps[0]
            if jump.position >= valid_length or jump.position not in logits_by_position:
                return
            logits = logits_by_position[jump.position]
            if sampler.logit_bias:
                logits = Logits(sampler.apply_logit_bias(logits.to_array()))
            sampler.cursor.masked_steps += jump.find_masked_steps(logits)
            del self.pending_jumps[0]

    def truncate_jumps(self, sequence_length: int) -> None:
        """Discard the jumps whose forced token is not among the first `sequence_length` tokens."""
        self.pending_jumps = [
            jump for jump in self.pending_jumps if jump.position < sequence_length - 1
        ]


def can_hide_distortion(cursor: ReplyCursor, jumps: list[JumpForwardStep]) -> bool:
    """Return True if `jumps`, which end the output of `cursor`, need a verifying forward pass."""
    if not jumps:
        return False
    cursor_before = jumps[0].cursor_before
    if cursor.reply.can_truncate_value(cursor_before.answer):
        return True
    forced_text = cursor.data[len(cursor_before.data) :]
    return cursor.reply.can_distort_value(cursor_before.data, forced_text)
