"""A packed session for models that interleave recurrent layers with attention layers.

All slots share one forward pass. A recurrent layer must not process them as one sequence, so hooks
run it once per slot, with that slot's state.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from constrain.backends.transformers.packed_session import (
    RECURRENT_LAYER_CLASS_NAME,
    PackedSession,
    list_cache_layer_class_names,
)
from constrain.backends.transformers.prefix_cache import CachedSequence
from constrain.decoding.logits import Logits
from constrain.decoding.protocols import Feed
from constrain.engine.slots import PREFIX_SLOT_COUNT
from constrain.utils.annotations import get_signature


def _find_recurrent_modules(model: Any) -> Iterator[torch.nn.Module]:
    recurrent_layer_indices = {
        index
        for index, class_name in enumerate(list_cache_layer_class_names(model))
        if class_name == RECURRENT_LAYER_CLASS_NAME
    }

    def is_recurrent(module: torch.nn.Module) -> bool:
        if getattr(module, "layer_idx", None) not in recurrent_layer_indices:
            return False
        return "cache" in get_signature(module.forward).parameters

    # The enclosing decoder layer can have the same `layer_idx`, so select the innermost module.
    for module in model.get_decoder().modules():
        if is_recurrent(module) and not any(map(is_recurrent, module.children())):
            yield module


class HybridSession(PackedSession):
    can_rewind = False

    def __init__(self, model: Any, slot_count: int, context_size: int) -> None:
        self._recurrent_states = [DynamicCache(config=model.config) for _ in range(slot_count)]
        self._current_feeds: Sequence[Feed] = ()
        self._deferred_inputs: Sequence[torch.Tensor] = ()
        # Cached sequences are restored into separate cells, even if they shared cells before.
        super().__init__(
            model, slot_count, context_size, reserved_cell_count=PREFIX_SLOT_COUNT * context_size
        )
        self._hook_handles = []
        for module in _find_recurrent_modules(model):
            self._hook_handles.append(
                module.register_forward_pre_hook(self._select_first_feed, with_kwargs=True)
            )
            self._hook_handles.append(
                module.register_forward_hook(self._run_deferred_feeds, with_kwargs=True)
            )

    def _select_first_feed(self, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Restrict a recurrent layer's call to the first feed, and defer the other feeds."""
        # A call from another thread has a different cache.
        if kwargs.get("cache") is not self._cache:
            return None
        feed_lengths = [len(feed.tokens) for feed in self._current_feeds]
        first_input, *self._deferred_inputs = kwargs["hidden_states"].split(feed_lengths, dim=1)
        return args, kwargs | {
            "hidden_states": first_input,
            "cache": self._recurrent_states[self._current_feeds[0].slot],
        }

    def _run_deferred_feeds(
        self, module: Any, args: Any, kwargs: dict[str, Any], output: Any
    ) -> Any:
        """Run `module` on each deferred feed, and concatenate the outputs of all feeds."""
        feeds = self._current_feeds
        if not feeds or kwargs.get("cache") is not self._recurrent_states[feeds[0].slot]:
            return None
        outputs = [output]
        for feed, hidden_states in zip(feeds[1:], self._deferred_inputs, strict=True):
            overrides = {"hidden_states": hidden_states, "cache": self._recurrent_states[feed.slot]}
            outputs.append(module.forward(*args, **kwargs | overrides))
        return torch.cat(outputs, dim=1)

    def _run_forward_pass(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        self._current_feeds = feeds
        try:
            return super()._run_forward_pass(feeds)
        finally:
            self._current_feeds = ()
            self._deferred_inputs = ()

    def truncate(self, slot: int, length: int) -> None:
        if length < len(self.tokens(slot)):
            assert length == 0
            self._recurrent_states[slot] = DynamicCache(config=self._model.config)
        super().truncate(slot, length)

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        super().copy(source, target, length)
        self._recurrent_states[target] = copy.deepcopy(self._recurrent_states[source])

    def _select_slots_to_cache(self) -> dict[int, int]:
        """Select the prefix slots, and the longest sequence to locate where a prompt diverges."""
        longest_slot = max(
            range(self.slots - PREFIX_SLOT_COUNT), key=lambda slot: len(self.tokens(slot))
        )
        return {0: longest_slot} | {slot: slot for slot in range(-PREFIX_SLOT_COUNT, 0)}

    def _export_sequence(self, slot: int, target_slot: int) -> CachedSequence:
        sequence = super()._export_sequence(slot, target_slot)
        sequence.recurrent_state = self._recurrent_states[slot]
        return sequence

    def _restore_sequence(self, sequence: CachedSequence) -> None:
        super()._restore_sequence(sequence)
        self._recurrent_states[sequence.slot] = sequence.recurrent_state

    def release(self) -> None:
        for handle in self._hook_handles:
            handle.remove()
        super().release()
