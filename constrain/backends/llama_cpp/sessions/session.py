"""The `Session` implementation for a llama.cpp context, with its batch and KV cache calls."""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import Llama

from constrain.backends.kv_cells import PooledSession
from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.sessions.lifetime import ModelLifetime
from constrain.backends.model_loader.native_log import capture_native_errors
from constrain.decoding.logits import Logits, TokenCandidates
from constrain.decoding.protocols import Feed
from constrain.errors import GenerationFailed
from constrain.matchers.vocabulary import LogitsArray

type LoraAdapters = list[tuple[Any, float]]
"""The handles of loaded LoRA adapters, each with its scale."""
_CPU_TILE_SIZE = 4
"""CPU kernels process four tokens at once and a remainder singly, so three cost more than four."""


def can_rewind(llm: Llama) -> bool:
    """Return True if the cache of `llm` can be truncated at any position."""
    model = llm.model
    is_stateful = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(
        model
    )
    return not (is_stateful or _has_window_only_cache(llm))


def _has_window_only_cache(llm: Llama) -> bool:
    return llama_cpp.llama_model_n_swa(llm.model) > 0 and not llm.context_params.swa_full


class _BatchToken(NamedTuple):
    token: int
    position: int
    slot: int
    requires_logits: bool


class _BorrowedLogits(Logits):
    """A view of the context's logits buffer, which is freed when the model is closed."""

    def __init__(self, view: LogitsArray, lifetime: ModelLifetime) -> None:
        super().__init__(view)
        self._lifetime = lifetime

    def to_array(self) -> LogitsArray:
        with self._lifetime.keep_alive():
            return super().to_array().copy()

    def has_top_token_margin(self, margin: float) -> bool:
        with self._lifetime.keep_alive():
            return super().has_top_token_margin(margin)

    def get_candidates(self) -> TokenCandidates:
        with self._lifetime.keep_alive():
            return super().get_candidates()


class LlamaSession(PooledSession):
    """A session on one llama.cpp context. Construct it inside `ModelLifetime.keep_alive`."""

    def __init__(
        self, llm: Llama, context: internals.NativeContext, slot_count: int, lifetime: ModelLifetime
    ) -> None:
        is_recurrent = llama_cpp.llama_model_is_recurrent(llm.model)
        super().__init__(slot_count, cell_count=math.inf if is_recurrent else context.n_ctx())
        self.can_rewind = can_rewind(llm)
        self._window_size = llama_cpp.llama_model_n_swa(llm.model)
        self._has_window_only_cache = _has_window_only_cache(llm)
        self._enable_padding = (
            self.can_rewind and not self._window_size and not llm.model_params.n_gpu_layers
        )
        self._context = context
        self._lifetime = lifetime
        self.on_release: Callable[[], None] = lambda: None
        self._lora_adapters: LoraAdapters = []
        self._vocabulary_size = llm.n_vocab()
        self.max_forward_pass_token_count: int = llama_cpp.llama_n_batch(context.ctx)
        self._max_output_count = context.params.n_outputs_max or self.max_forward_pass_token_count
        self._slot_ids = np.arange(slot_count, dtype=np.int32)

    def _get_position(self, index: int) -> int:
        """Return the position of token `index`. An image can use fewer positions than cells."""
        return index

    def can_resume(self, slot: int, length: int) -> bool:
        # Even with swa_full, llama.cpp reuses cells that precede their sequence's sliding window.
        if not self._window_size or not length:
            return True
        with self._lifetime.keep_alive():
            min_position: int = llama_cpp.llama_memory_seq_pos_min(self._context.memory, slot)
        return 0 <= min_position <= max(self._get_position(length) - self._window_size + 1, 0)

    def truncate(self, slot: int, length: int) -> None:
        if length < len(self.tokens(slot)):
            self._truncate_cache(slot, length)

    def _truncate_cache(self, slot: int, length: int) -> None:
        """Truncate the cell table and the KV cache. On failure, clear `slot` and raise."""
        with self._lifetime.keep_alive():
            self._table.truncate_slot(slot, length)
            position = self._get_position(length)
            if not llama_cpp.llama_memory_seq_rm(self._context.memory, slot, position, -1):
                self._truncate_cache(slot, 0)
                raise GenerationFailed(
                    f"llama.cpp could not truncate the KV cache of slot {slot} to {length} tokens"
                )

    def copy(self, source: int, target: int, length: int) -> None:
        with self._lifetime.keep_alive():
            self._table.copy_prefix(source, target, length)
            llama_cpp.llama_memory_seq_cp(self._context.memory, source, target, 0, length)
            if self._has_window_only_cache:
                self._copy_window(source, target)

    def _copy_window(self, source: int, target: int) -> None:
        """Copy the sliding window of slot `source` into separate cells for slot `target`.

        llama.cpp never reuses shared cells, and this pool holds only one window per slot.
        """
        context = self._context.ctx
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        byte_count = llama_cpp.llama_state_seq_get_size_ext(context, source, flags)
        state = (ctypes.c_uint8 * byte_count)()
        llama_cpp.llama_state_seq_get_data_ext(context, state, byte_count, source, flags)
        if not llama_cpp.llama_state_seq_set_data_ext(context, state, byte_count, target, flags):
            self._truncate_cache(target, 0)
            raise GenerationFailed(
                f"llama.cpp could not copy the sliding window of slot {source} to slot {target}"
            )

    def evaluate(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        with self._lifetime.keep_alive():
            try:
                logits = self._evaluate_feeds(feeds)
                for feed in feeds:
                    self._table.append_tokens(feed.slot, feed.tokens)
            except BaseException:
                # After an error or a KeyboardInterrupt, the number of decoded tokens is unknown.
                for feed in feeds:
                    self._truncate_cache(feed.slot, feed.start if self.can_rewind else 0)
                raise
        return logits

    def _evaluate_feeds(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        """Decode `feeds` and return their logits, without updating the cell table."""
        entries = []
        for feed in feeds:
            output_indices = set(feed.outputs)
            position_offset = self._get_position(feed.start) - feed.start
            for index, token in enumerate(feed.tokens, feed.start):
                entries.append(
                    _BatchToken(token, index + position_offset, feed.slot, index in output_indices)
                )
        logits_by_slot: dict[int, list[Logits]] = {feed.slot: [] for feed in feeds}
        last_entry = entries[-1]
        is_one_below_tile_size = len(entries) % _CPU_TILE_SIZE == _CPU_TILE_SIZE - 1
        should_pad = (
            self._enable_padding and is_one_below_tile_size and len(entries) < self.free_cells
        )
        if should_pad:
            entries.append(
                last_entry._replace(position=last_entry.position + 1, requires_logits=False)
            )
        batches = list(self._split_into_batches(entries))
        for batch in batches:
            self._decode_batch(batch)
            # The next batch overwrites the logits buffer, so only the last one can borrow it.
            is_last_batch = batch is batches[-1]
            read_logits = self._borrow_logits if is_last_batch else self._copy_logits
            for index, entry in enumerate(batch):
                if entry.requires_logits:
                    logits_by_slot[entry.slot].append(read_logits(index))
        if should_pad:
            llama_cpp.llama_memory_seq_rm(
                self._context.memory, last_entry.slot, last_entry.position + 1, -1
            )
        return list(logits_by_slot.values())

    def _split_into_batches(self, entries: list[_BatchToken]) -> Iterator[list[_BatchToken]]:
        """Split `entries` by the context's limits on tokens and on rows of logits per batch."""
        start = 0
        output_count = 0
        for index, entry in enumerate(entries):
            output_count += entry.requires_logits
            if (
                index - start == self.max_forward_pass_token_count
                or output_count > self._max_output_count
            ):
                yield entries[start:index]
                start = index
                output_count = entry.requires_logits
        yield entries[start:]

    def _borrow_logits(self, index: int) -> Logits:
        return _BorrowedLogits(self._get_logits_view(index), self._lifetime)

    def _copy_logits(self, index: int) -> Logits:
        return Logits(self._get_logits_view(index).copy())

    def _get_logits_view(self, index: int) -> LogitsArray:
        first_logit = llama_cpp.llama_get_logits_ith(self._context.ctx, index).contents
        row = (ctypes.c_float * self._vocabulary_size).from_address(ctypes.addressof(first_logit))
        return np.frombuffer(memoryview(row), np.float32)

    def _decode_batch(self, entries: list[_BatchToken]) -> None:
        tokens, positions, slots, logits_flags = np.array(entries, np.int32).T.copy()
        slot_addresses = self._slot_ids.ctypes.data + self._slot_ids.itemsize * slots.astype(
            np.intp
        )
        arrays: dict[str, np.ndarray] = {
            "token": tokens,
            "pos": positions,
            "n_seq_id": np.ones(len(entries), np.int32),
            "seq_id": slot_addresses,
            "logits": logits_flags.astype(np.int8),
        }
        batch = llama_cpp.llama_batch(n_tokens=len(entries))
        for name, array in arrays.items():
            setattr(batch, name, array.ctypes.data_as(type(getattr(batch, name))))
        with capture_native_errors(self._context.verbose) as errors:
            status = llama_cpp.llama_decode(self._context.ctx, batch)
        if status:
            message = f"llama.cpp could not evaluate the batch (status {status}): {errors}"
            raise GenerationFailed(message)

    def set_lora_adapters(self, adapters: LoraAdapters) -> None:
        """Apply `adapters`, and clear all slots if they differ from the current adapters."""
        if adapters == self._lora_adapters:
            return
        adapter_count = len(adapters)
        handles = (llama_cpp.llama_adapter_lora_p_ctypes * adapter_count)(
            *(handle for handle, _ in adapters)
        )
        scales = (ctypes.c_float * adapter_count)(*(scale for _, scale in adapters))
        if llama_cpp.llama_set_adapters_lora(self._context.ctx, handles, adapter_count, scales):
            raise GenerationFailed("llama.cpp could not apply the LoRA adapters")
        self._lora_adapters = adapters
        for slot in range(self.slots):
            self.truncate(slot, 0)

    def release(self) -> None:
        """Call `on_release`. The cached prefixes remain available to the next call."""
        self.on_release()

    def close_context(self) -> None:
        self._context.close()
