"""The resources that this library allocates for a `Llama`. They are freed with its weights."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import Llama

from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.sessions.context_lock import ContextLock
from constrain.backends.llama_cpp.sessions.lifetime import ModelLifetime
from constrain.backends.llama_cpp.sessions.session import LlamaSession, LoraAdapters, can_rewind
from constrain.backends.llama_cpp.sessions.vocabulary import read_vocabulary
from constrain.backends.model_loader.native_log import capture_native_errors
from constrain.decoding.options import DEFAULT_BATCH_SIZE
from constrain.decoding.protocols import LoraScales
from constrain.engine.slots import PREFIX_SLOT_COUNT
from constrain.errors import GenerationFailed, InvalidOption, ModelClosed
from constrain.matchers.vocabulary import Vocabulary
from constrain.utils.fork_safety import ForkSafeLock, pause_openmp_before_fork

CELLS_PER_SLOT = 128
"""Extra cells per slot, added to `n_ctx`. More cells batch longer sequences, but use memory."""
_OUTPUTS_PER_SLOT = 4
"""Rows of logits reserved per slot. Each uses memory, and a batch that needs more is split."""


class ContextAllocationError(GenerationFailed):
    """llama.cpp could not allocate an additional context."""


class LlamaResources:
    """The locks, vocabulary, contexts and adapters of one `Llama`.

    This object has no reference to the `Llama`, so it does not prevent garbage collection.
    """

    def __init__(self, llm: Llama) -> None:
        pause_openmp_before_fork(internals.get_library_path())
        self.context_lock = ContextLock()
        self.lifetime = ModelLifetime()
        self._model = internals.get_native_model(llm)
        self._lock = ForkSafeLock()
        self._vocabulary: Vocabulary | None = None
        self._batch_session: LlamaSession | None = None
        self._lora_handles: dict[Path, Any] = {}
        self.projector: Any = None
        # The bound method also keeps `self` alive while the `Llama` is open.
        self.lifetime.free_model = internals.intercept_close(llm, self._close_model)
        if internals.is_closed(llm):
            self._close_model()
            raise ModelClosed
        internals.add_model_cleanup_callback(llm, _create_lora_finalizer(self._lora_handles))

    def _close_model(self) -> None:
        self.lifetime.close()

    @property
    def vocabulary(self) -> Vocabulary:
        with self.lifetime.keep_alive(), self._lock:
            if self._vocabulary is None:
                self._vocabulary = read_vocabulary(self._model.vocab, self.lifetime)
            return self._vocabulary

    def load_lora_adapters(self, llm: Llama, lora: LoraScales) -> LoraAdapters:
        """Return the adapter from `llm.lora_path`, if any, followed by the adapters in `lora`."""
        base_adapter = internals.get_base_lora_adapter(llm)
        base_adapters = [(base_adapter, llm.lora_scale)] if base_adapter else []
        return base_adapters + [(self._load_lora(path), scale) for path, scale in lora.items()]

    def _load_lora(self, path: Path) -> Any:
        with self.lifetime.keep_alive(), self._lock:
            if path not in self._lora_handles:
                if not path.is_file():
                    raise InvalidOption(f"the LoRA adapter {path} does not exist")
                handle = llama_cpp.llama_adapter_lora_init(self._model.model, bytes(path))
                if not handle:
                    raise InvalidOption(f"{path} is not a GGUF LoRA adapter for this model")
                self._lora_handles[path] = handle
            return self._lora_handles[path]

    def get_batch_session(self, llm: Llama, slot_count: int, lora: LoraScales) -> LlamaSession:
        """Return the scheduler's session, which is reused until a call needs more slots."""
        with self.lifetime.keep_alive():
            if not can_rewind(llm):
                slot_count = min(
                    slot_count + PREFIX_SLOT_COUNT, llama_cpp.llama_max_parallel_sequences()
                )
            if self._batch_session is not None and self._batch_session.slots < slot_count:
                self._batch_session.close_context()
                self._batch_session = None
            if self._batch_session is None:
                self._batch_session = self.create_session(llm, slot_count)
            self._batch_session.set_lora_adapters(self.load_lora_adapters(llm, lora))
            return self._batch_session

    def create_session(self, llm: Llama, slot_count: int) -> LlamaSession:
        """Create a session on a new context with the same weights and a unified KV cache."""
        params = type(llm.context_params).from_buffer_copy(llm.context_params)
        params.n_seq_max = slot_count
        params.kv_unified = True
        params.embeddings = False
        params.n_batch = max(params.n_batch, slot_count)
        params.n_ubatch = max(params.n_ubatch, slot_count)
        params.n_outputs_max = min(
            max(slot_count, DEFAULT_BATCH_SIZE) * _OUTPUTS_PER_SLOT, params.n_batch
        )
        # llama.cpp treats the pool size as a sequence length, and logs a false overflow warning.
        with self.lifetime.keep_alive(), capture_native_errors(llm.verbose) as errors:
            params.n_ctx = _compute_pool_size(llm, slot_count)
            try:
                context = internals.NativeContext(
                    model=self._model, params=params, verbose=llm.verbose
                )
            except ValueError as error:
                raise ContextAllocationError(
                    f"llama.cpp could not allocate a context for {slot_count} sequences "
                    f"({errors}); reduce batch_size or n_ctx if memory is insufficient"
                ) from error
            return LlamaSession(llm, context, slot_count, self.lifetime)


def _compute_pool_size(llm: Llama, slot_count: int) -> int:
    """Return the cell count for a context with `slot_count` slots.

    llama.cpp selects LongRoPE frequencies by this count, so it must not cross their threshold.
    """
    cell_count = llm.n_ctx() + slot_count * CELLS_PER_SLOT
    key_prefix = f"{llm.metadata['general.architecture']}.rope.scaling"
    threshold = int(llm.metadata.get(f"{key_prefix}.original_context_length", 0))
    if llm.n_ctx() <= threshold and llm.metadata.get(f"{key_prefix}.type") != "yarn":
        return min(cell_count, threshold)
    return cell_count


def _create_lora_finalizer(lora_handles: dict[Path, Any]) -> Callable[[], None]:
    def free_adapters() -> None:
        while lora_handles:
            llama_cpp.llama_adapter_lora_free(lora_handles.popitem()[1])

    return free_adapters


_resources_by_model: weakref.WeakKeyDictionary[Llama, weakref.ref[LlamaResources]] = (
    weakref.WeakKeyDictionary()
)
_resources_lock = ForkSafeLock()

mmproj_finders: weakref.WeakKeyDictionary[Llama, Callable[[], Path | None]]
mmproj_finders = weakref.WeakKeyDictionary()
"""Set by `load`. A finder can download a file, so it runs only for the model's first image."""


def get_llama_resources(llm: Llama) -> LlamaResources:
    """Return the resources of `llm`, creating them on first use.

    Raise `ModelClosed` if `llm` is closed and its resources are no longer referenced.
    """
    with _resources_lock:
        reference = _resources_by_model.get(llm)
        resources = None if reference is None else reference()
        if resources is None:
            internals.validate_model(llm)
            resources = LlamaResources(llm)
            _resources_by_model[llm] = weakref.ref(resources)
        return resources
