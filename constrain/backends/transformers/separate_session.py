"""A transformers session for models that cannot be packed, with a cache and a pass per slot."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from constrain.backends.transformers import internals
from constrain.backends.transformers.device_logits import split_logits_rows
from constrain.backends.transformers.images import ImageInputs, move_inputs_to_device
from constrain.decoding.logits import Logits
from constrain.decoding.protocols import Feed

_MAX_SINGLE_TOKEN_STEPS = 32
"""Some caches accept only one token per step. Beyond this count, a new prefill is faster."""


class _SlotSequence:
    """The state of one slot. Tokens are evaluated lazily, so a prompt needs one forward pass."""

    def __init__(
        self, model: Any, image_inputs: ImageInputs | None, tokens: Sequence[int] = ()
    ) -> None:
        self._image_inputs = image_inputs
        self.tokens = list(tokens)
        self._model = model
        self._computed_token_count = 0
        self._model_inputs: dict[str, Any] = {}

    def compute_logits(self, output_positions: list[int]) -> list[Logits]:
        """Return the logits at `output_positions`, which must end at the last token."""
        if self._image_inputs is not None:
            return self._compute_logits_with_images(
                self._image_inputs.prompt_token_count, output_positions
            )
        if (
            not self._computed_token_count
            or len(self.tokens) - self._computed_token_count > _MAX_SINGLE_TOKEN_STEPS
        ):
            rows = self._run_forward_pass(
                0, len(self.tokens), logits_to_keep=len(self.tokens) - output_positions[0]
            )
        else:
            positions = range(self._computed_token_count, len(self.tokens))
            rows = [
                self._run_forward_pass(position, position + 1, logits_to_keep=1)[0]
                for position in positions
            ]
        return [rows[position - len(self.tokens)] for position in output_positions]

    def _compute_logits_with_images(
        self, prompt_token_count: int, output_positions: list[int]
    ) -> list[Logits]:
        """Prefill the prompt separately, because the processor's inputs match only its length."""
        rows = (
            []
            if self._computed_token_count
            else self._run_forward_pass(0, prompt_token_count, logits_to_keep=1)
        )
        for position in range(self._computed_token_count, len(self.tokens)):
            rows += self._run_forward_pass(position, position + 1, logits_to_keep=1)
        return [rows[position - len(self.tokens)] for position in output_positions]

    @torch.inference_mode()
    def _run_forward_pass(self, start: int, end: int, logits_to_keep: int) -> list[Logits]:
        """Evaluate `tokens[start:end]`, and return the last `logits_to_keep` rows of logits."""
        model = self._model
        input_ids = torch.tensor([self.tokens[:end]], device=model.device)
        is_prefill = start == 0
        if is_prefill:
            image_tensors = (
                move_inputs_to_device(self._image_inputs, model) if self._image_inputs else {}
            )
            self._model_inputs = internals.build_prefill_inputs(model, input_ids, image_tensors)
        if internals.supports_logits_to_keep(model):
            self._model_inputs["logits_to_keep"] = logits_to_keep
        prepared_inputs = model.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=None if is_prefill else 1,
            is_first_iteration=is_prefill,
            **self._model_inputs,
        )
        outputs = model(**prepared_inputs, return_dict=True)
        self._model_inputs = internals.build_decode_inputs(model, outputs, self._model_inputs)
        for name in self._image_inputs.tensors if self._image_inputs and is_prefill else ():
            # Per-token inputs are extended with the sequence. Only the prefill needs the pixels.
            if "token_type" not in name and "cross_attention" not in name:
                del self._model_inputs[name]
        self._computed_token_count = end
        return split_logits_rows(outputs.logits[0, -logits_to_keep:])


class SeparateSession:
    can_rewind = False
    free_cells = math.inf

    def __init__(
        self, model: Any, slot_count: int, image_inputs: ImageInputs | None = None
    ) -> None:
        self.slots = slot_count
        self._image_inputs = image_inputs
        self._model = model
        self._sequences = [_SlotSequence(model, image_inputs) for _ in range(slot_count)]

    def tokens(self, slot: int) -> Sequence[int]:
        return self._sequences[slot].tokens

    def truncate(self, slot: int, length: int) -> None:
        if length < len(self.tokens(slot)):
            self.copy(slot, slot, length)

    def copy(self, source: int, target: int, length: int) -> None:
        tokens = self.tokens(source)[:length]
        self._sequences[target] = _SlotSequence(self._model, self._image_inputs, tokens)

    def release(self) -> None:
        """Cache nothing, because the weights can change before the next call."""

    def evaluate(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        logits = []
        for feed in feeds:
            sequence = self._sequences[feed.slot]
            sequence.tokens += feed.tokens
            logits.append(sequence.compute_logits(feed.outputs) if feed.outputs else [])
        return logits
