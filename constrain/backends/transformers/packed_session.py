"""A transformers session that packs the tokens of all slots into one unpadded forward pass.

The model processes them as a single sequence. An attention mask restricts each token to the cells
of its slot, so a shared prefix is stored once and a slot can be truncated at any position.
"""

from collections.abc import Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from constrain.backends.kv_cells import PooledSession
from constrain.backends.transformers import internals
from constrain.backends.transformers.device_logits import split_logits_rows
from constrain.backends.transformers.prefix_cache import (
    MIN_CACHED_PREFIX_TOKEN_COUNT,
    CachedPrefix,
    CachedSequence,
    ModelFingerprint,
    cached_prefixes,
)
from constrain.decoding.logits import Logits
from constrain.decoding.protocols import Feed
from constrain.errors import OutOfMemory

_CELLS_PER_SLOT = 512
"""Extra cells per slot, added to the context size. Only cells in use consume memory."""
_FULL_ATTENTION = "full_attention"
_SLIDING_ATTENTION = "sliding_attention"
_RECURRENT_LAYER_TYPES = ("linear_attention", "conv")

_KV_LAYER_CLASS_NAMES = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_SHARED_KV_LAYER_CLASS_NAME = "DummyLayer"
RECURRENT_LAYER_CLASS_NAME = "LinearAttentionLayer"
_SUPPORTED_HYBRID_MODEL_TYPES = ("qwen3_5", "qwen3_next", "lfm2", "granitemoehybrid")
"""Hybrid models whose recurrent layers can advance an existing state by several tokens at once."""


def list_cache_layer_class_names(model: Any) -> list[str]:
    return [type(layer).__name__ for layer in DynamicCache(config=model.config).layers]


def is_hybrid(model: Any) -> bool:
    return RECURRENT_LAYER_CLASS_NAME in list_cache_layer_class_names(model)


def can_pack_sequences(model: Any) -> bool:
    """Return True if `model` accepts a custom attention mask and has only supported cache types."""
    config = model.config.get_text_config()
    # Models with the legacy keyword use a different cache class for their recurrent layers.
    cache_keyword = internals.find_cache_keyword(model)
    is_supported_hybrid = (
        config.model_type.startswith(_SUPPORTED_HYBRID_MODEL_TYPES) and cache_keyword == "cache"
    )
    if not internals.supports_custom_attention_mask(model, is_allowlisted=is_supported_hybrid):
        return False
    if cache_keyword is None or not internals.supports_logits_to_keep(model):
        return False
    supported_layer_types = {_FULL_ATTENTION, _SLIDING_ATTENTION}
    supported_class_names = {*_KV_LAYER_CLASS_NAMES, _SHARED_KV_LAYER_CLASS_NAME}
    if is_supported_hybrid:
        supported_layer_types.update(_RECURRENT_LAYER_TYPES)
        supported_class_names.add(RECURRENT_LAYER_CLASS_NAME)
    if not _get_layer_types(config) <= supported_layer_types or getattr(
        config, "attention_chunk_size", None
    ):
        return False
    return set(list_cache_layer_class_names(model)) <= supported_class_names


def _get_layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


class _PooledLayer(DynamicLayer):
    """One layer's keys and values, indexed by cell. The session sets the cells of each pass."""

    write_cell_indices: torch.Tensor
    visible_cell_count: int

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys = self._write_cells(self.keys, key_states)
        self.values = self._write_cells(self.values, value_states)
        return (
            self.keys[..., : self.visible_cell_count, :],
            self.values[..., : self.visible_cell_count, :],
        )

    def _write_cells(self, pool: torch.Tensor | None, states: torch.Tensor) -> torch.Tensor:
        """Write `states` at `write_cell_indices`, and return `pool`, reallocated if too small."""
        if pool is None or pool.shape[-2] < self.visible_cell_count:
            # Over-allocate by 25% to avoid copying the pool for every token.
            resized_pool = states.new_zeros(
                *states.shape[:-2], self.visible_cell_count * 5 // 4, states.shape[-1]
            )
            if pool is not None:
                resized_pool[..., : pool.shape[-2], :] = pool
            pool = resized_pool
        return pool.index_copy_(-2, self.write_cell_indices.to(states.device), states)

    def read_cells(self, cells: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.keys is not None and self.values is not None
        indices = torch.tensor(cells, device=self.keys.device)
        return self.keys.index_select(-2, indices), self.values.index_select(-2, indices)


class PackedSession(PooledSession):
    can_rewind = True

    def __init__(
        self, model: Any, slot_count: int, context_size: int, reserved_cell_count: int = 0
    ) -> None:
        """Create the pool, with `reserved_cell_count` extra cells that `free_cells` excludes."""
        cell_count = context_size + slot_count * _CELLS_PER_SLOT
        super().__init__(slot_count, cell_count)
        self._model = model
        self._config = model.config.get_text_config()
        class_names = list_cache_layer_class_names(model)
        self._pooled_layers = {
            index: _PooledLayer()  # type: ignore[no-untyped-call]
            for index, class_name in enumerate(class_names)
            if class_name in _KV_LAYER_CLASS_NAMES
        }
        default_layers = DynamicCache(config=model.config).layers
        self._cache = Cache(
            layers=[
                self._pooled_layers.get(index, layer) for index, layer in enumerate(default_layers)
            ]
        )
        self._cache_keyword = str(internals.find_cache_keyword(model))
        self._slot_masks = np.zeros((slot_count, cell_count + reserved_cell_count), np.bool_)
        self._cell_positions = np.zeros(cell_count + reserved_cell_count, np.int32)
        self._fingerprint: ModelFingerprint | None = None
        self._is_pass_in_progress = False
        self._restore_prefix(cached_prefixes.pop(model, None))

    def _restore_prefix(self, cached_prefix: CachedPrefix | None) -> None:
        """Load the previous session's sequences, unless the model has changed."""
        if cached_prefix is None:
            return
        self._fingerprint = ModelFingerprint(self._model)
        if not self._fingerprint.is_equivalent(cached_prefix.fingerprint):
            return
        for sequence in cached_prefix.sequences:
            self._restore_sequence(sequence)
        for index, layer in self._pooled_layers.items():
            keys, values = zip(
                *(sequence.layers[index] for sequence in cached_prefix.sequences), strict=True
            )
            layer.keys = torch.cat(keys, dim=-2)
            layer.values = torch.cat(values, dim=-2)

    def _restore_sequence(self, sequence: CachedSequence) -> None:
        self._append_tokens(sequence.slot, sequence.tokens)

    def _export_sequence(self, slot: int, target_slot: int) -> CachedSequence:
        """Copy the contents of `slot`, for the next session to restore into `target_slot`."""
        cells = self._table.cells[slot]
        layers = {index: layer.read_cells(cells) for index, layer in self._pooled_layers.items()}
        return CachedSequence(target_slot, list(self.tokens(slot)), layers)

    def _select_slots_to_cache(self) -> dict[int, int]:
        """Map slots of the next session to slots of this one. Only the longest is cached."""
        return {0: max(range(self.slots), key=lambda slot: len(self.tokens(slot)))}

    @torch.inference_mode()
    def release(self) -> None:
        if self._fingerprint is None or self._is_pass_in_progress:
            return
        sequences = [
            self._export_sequence(slot, target_slot)
            for target_slot, slot in self._select_slots_to_cache().items()
            if len(self.tokens(slot)) >= MIN_CACHED_PREFIX_TOKEN_COUNT
        ]
        if sequences:
            cached_prefixes[self._model] = CachedPrefix(self._fingerprint, sequences)

    def truncate(self, slot: int, length: int) -> None:
        if length < len(self.tokens(slot)):
            self._slot_masks[slot, self._table.cells[slot][length:]] = False
            self._table.truncate_slot(slot, length)

    def copy(self, source: int, target: int, length: int) -> None:
        self._table.copy_prefix(source, target, length)
        self._slot_masks[target, self._table.cells[target]] = True

    def _append_tokens(self, slot: int, tokens: list[int]) -> list[int]:
        """Append `tokens` to `slot`, and return the cells allocated for them."""
        start = len(self.tokens(slot))
        self._table.append_tokens(slot, tokens)
        cells = self._table.cells[slot][start:]
        self._slot_masks[slot, cells] = True
        self._cell_positions[cells] = range(start, start + len(cells))
        return cells

    @torch.inference_mode()
    def evaluate(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        is_cacheable = any(
            feed.start + len(feed.tokens) >= MIN_CACHED_PREFIX_TOKEN_COUNT for feed in feeds
        )
        if is_cacheable and self._fingerprint is None:
            self._fingerprint = ModelFingerprint(self._model)

        self._is_pass_in_progress = True
        try:
            logits = self._run_forward_pass(feeds)
        except torch.OutOfMemoryError as error:
            for feed in feeds:
                self.truncate(feed.slot, feed.start if self.can_rewind else 0)
            self._is_pass_in_progress = False
            reason = str(error).partition("\n")[0]
            raise OutOfMemory(f"the device has no memory for this prompt: {reason}") from None
        self._is_pass_in_progress = False
        return logits

    def _run_forward_pass(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        entries: list[tuple[int, int, int, int]] = []
        output_indices: list[int] = []
        for feed in feeds:
            output_indices += [len(entries) + position - feed.start for position in feed.outputs]
            cells = self._append_tokens(feed.slot, feed.tokens)
            entries += zip(feed.tokens, count(feed.start), cells, repeat(feed.slot))
        device = self._model.device
        tokens, positions, cell_indices, slots = torch.tensor(entries).T.contiguous().to(device)
        # Free cells at the end of the pool need neither storage nor attention.
        visible_cell_count = 1 + int(
            np.flatnonzero(self._slot_masks[:, : self._table.allocated_cell_count].any(axis=0))[-1]
        )
        for layer in self._pooled_layers.values():
            layer.write_cell_indices = cell_indices
            layer.visible_cell_count = visible_cell_count
        output = self._model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=self._build_attention_masks(slots, positions, visible_cell_count),
            use_cache=True,
            # Not a tensor, because the last layer can be on a different device than the first.
            logits_to_keep=output_indices,
            **{self._cache_keyword: self._cache},
        )
        rows = iter(split_logits_rows(output.logits[0]))
        return [[next(rows) for _ in feed.outputs] for feed in feeds]

    def _build_attention_masks(
        self, slots: torch.Tensor, positions: torch.Tensor, cell_count: int
    ) -> Any:
        """Return one attention mask or, if the model mixes layer types, a dict of masks by type.

        Each mask has one row per token and one column per cell.
        """
        slot_masks = torch.from_numpy(self._slot_masks[:, :cell_count].copy()).to(slots.device)
        cell_positions = torch.from_numpy(self._cell_positions[:cell_count]).to(slots.device)
        is_visible = slot_masks[slots] & (cell_positions <= positions[:, None])
        window_size = getattr(self._config, "sliding_window", None)
        layer_types = _get_layer_types(self._config)
        if recurrent_types := layer_types.intersection(_RECURRENT_LAYER_TYPES):
            return {
                _FULL_ATTENTION: self._build_additive_mask(is_visible),
                **dict.fromkeys(recurrent_types),
            }
        if not window_size or layer_types == {_FULL_ATTENTION}:
            return self._build_additive_mask(is_visible)
        sliding_mask = self._build_additive_mask(
            is_visible & (cell_positions > positions[:, None] - window_size)
        )
        return (
            {
                _FULL_ATTENTION: self._build_additive_mask(is_visible),
                _SLIDING_ATTENTION: sliding_mask,
            }
            if _FULL_ATTENTION in layer_types
            else sliding_mask
        )

    def _build_additive_mask(self, is_visible: torch.Tensor) -> torch.Tensor:
        """Convert a boolean mask to the 4D tensor that attention adds to its scores."""
        dtype = self._model.dtype
        mask = torch.zeros_like(is_visible, dtype=dtype).masked_fill_(
            ~is_visible, torch.finfo(dtype).min
        )
        return mask[None, None]
