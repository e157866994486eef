"""Speculative decoding with a smaller GGUF model as the draft model."""

import contextlib
import threading
import weakref

import numpy as np
from llama_cpp import Llama

from constrain.backends.llama_cpp.sessions.lifetime import ModelLifetime
from constrain.backends.llama_cpp.sessions.resources import get_llama_resources
from constrain.backends.llama_cpp.sessions.session import LlamaSession, can_rewind
from constrain.decoding.logprobs import log_softmax
from constrain.decoding.options import DEFAULT_BATCH_SIZE
from constrain.decoding.protocols import Feed
from constrain.decoding.speculative.proposers import Draft
from constrain.engine.slots import get_common_prefix_length
from constrain.errors import GenerationFailed, ModelClosed, UnsupportedModel
from constrain.matchers.vocabulary import LogitsArray, Vocabulary


def _close_session(session: LlamaSession, lifetime: ModelLifetime) -> None:
    # A closed model has already freed its contexts.
    with contextlib.suppress(ModelClosed), lifetime.keep_alive():
        session.close_context()


class LlamaDraftProposer:
    """Proposes draft tokens on a dedicated context, with one slot per slot of the target model."""

    def __init__(self, llm: Llama) -> None:
        resources = get_llama_resources(llm)
        self._llm = llm
        self._lock = threading.Lock()
        self._vocabulary = resources.vocabulary
        with resources.lifetime.keep_alive():
            if not can_rewind(llm):
                raise UnsupportedModel(
                    "a draft model requires a cache that supports rollback, and the cache of "
                    f"{llm.model_path} does not"
                )
            self._context_size = llm.n_ctx()
            self._session = resources.create_session(llm, DEFAULT_BATCH_SIZE)
            self._slot_salts: list[str | None] = [None] * self._session.slots
            weakref.finalize(self, _close_session, self._session, resources.lifetime)
            self._session.set_lora_adapters(resources.load_lora_adapters(llm, {}))

    def validate_vocabulary(self, target_vocabulary: Vocabulary) -> None:
        """Raise `UnsupportedModel` if a token has a different text in `target_vocabulary`."""
        draft_vocabulary = self._vocabulary
        if draft_vocabulary.pieces == target_vocabulary.pieces:
            return
        # Models of one family may pad their vocabularies differently, but only with unused tokens.
        for token in range(max(len(draft_vocabulary), len(target_vocabulary))):
            if draft_vocabulary.text_of(token) != target_vocabulary.text_of(token):
                raise UnsupportedModel(
                    f"the draft model's vocabulary is not the target's: token {token} is "
                    f"{draft_vocabulary.text_of(token)!r} in the draft model and "
                    f"{target_vocabulary.text_of(token)!r} in the target model"
                )

    def propose_draft_tokens(
        self, draft: Draft, min_token_count: int, max_token_count: int, min_confidence: float
    ) -> None:
        """Push up to `max_token_count` greedy tokens onto `draft`.

        After `min_token_count` tokens, stop at the first with a probability below `min_confidence`.
        """
        with self._lock:
            while not draft.done and draft.guessed < max_token_count:
                tokens = draft.context
                if len(tokens) > self._context_size or max(tokens) >= len(self._vocabulary):
                    return
                logits = self._compute_logits(
                    draft.slot % self._session.slots, tokens, draft.speculation_context.cache_salt
                )
                try:
                    masked_logits = draft.restrict(logits)
                except GenerationFailed:
                    # The draft has no valid continuation, but the target may choose other tokens.
                    return
                token = int(masked_logits.argmax())
                is_improbable = np.exp(log_softmax(masked_logits)[token]) < min_confidence
                if (is_improbable and draft.guessed >= min_token_count) or not draft.push(token):
                    return

    def _compute_logits(self, slot: int, tokens: list[int], cache_salt: str | None) -> LogitsArray:
        """Return the logits after `tokens`, reusing the longest prefix cached with `cache_salt`."""
        session = self._session
        slots = range(session.slots)
        prefix_lengths = [
            get_common_prefix_length(session.tokens(index), tokens[:-1]) for index in slots
        ]
        prefix_lengths = [
            length
            if self._slot_salts[index] == cache_salt and session.can_resume(index, length)
            else 0
            for index, length in enumerate(prefix_lengths)
        ]
        start = max(prefix_lengths)
        if prefix_lengths[slot] == start:
            session.truncate(slot, start)
        else:
            session.truncate(slot, 0)
            session.copy(prefix_lengths.index(start), slot, start)
        self._slot_salts[slot] = cache_salt
        for other_slot in slots:
            if other_slot != slot and session.free_cells < len(tokens) - start:
                session.truncate(other_slot, 0)
        feed = Feed(slot, start, tokens[start:], [len(tokens) - 1])
        return session.evaluate([feed])[0][0].to_array()
