"""Sessions on the native context of a `Llama`, which reuse the prompt that it has cached."""

from collections.abc import Sequence

import llama_cpp
from llama_cpp import Llama

from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.original_methods import ORIGINAL_METHODS
from constrain.backends.llama_cpp.sessions.lifetime import ModelLifetime
from constrain.backends.llama_cpp.sessions.session import LlamaSession
from constrain.decoding.logits import Logits
from constrain.decoding.protocols import Feed


def is_already_evaluated(llm: Llama, prompt: object) -> bool:
    """Return True if the caller has already evaluated `prompt` in the native context.

    A vision chat handler does so, with placeholder ids for an image. Evaluating those ids again
    would overwrite the image.
    """
    if not isinstance(prompt, list) or not prompt or not internals.has_fresh_logits(llm):
        return False
    return bool(prompt == llm.input_ids[: llm.n_tokens].tolist())


class NativeContextSession(LlamaSession):
    """A session that keeps `Llama.input_ids` and `n_tokens` in sync. Requires a `ContextLease`."""

    def __init__(self, llm: Llama, lifetime: ModelLifetime) -> None:
        super().__init__(llm, internals.get_native_context(llm), 1, lifetime)
        self._llm = llm
        self._import_cached_tokens()

    def _import_cached_tokens(self) -> None:
        llm = self._llm
        self._table.append_tokens(0, llm.input_ids[: llm.n_tokens].tolist())
        # After a reset or an interrupt, the KV cache has not yet been truncated to `n_tokens`.
        cached_token_count = llama_cpp.llama_memory_seq_pos_max(self._context.memory, 0) + 1
        if cached_token_count > llm.n_tokens and self.can_rewind:
            self._truncate_cache(0, llm.n_tokens)
        elif cached_token_count != llm.n_tokens:
            self._truncate_cache(0, 0)

    def _truncate_cache(self, slot: int, length: int) -> None:
        self._llm.n_tokens = length
        internals.mark_logits_stale(self._llm)
        super()._truncate_cache(slot, length)

    def _evaluate_feeds(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        llm = self._llm
        (feed,) = feeds
        end = feed.start + len(feed.tokens)
        if internals.is_logits_all_enabled(llm):
            # `Llama.eval` must run, because it populates `Llama.scores`.
            ORIGINAL_METHODS["eval"](llm, feed.tokens)
            logits = [[Logits(llm.scores[position].copy()) for position in feed.outputs]]
        else:
            logits = super()._evaluate_feeds(feeds)
            llm.input_ids[feed.start : end] = feed.tokens
            llm.n_tokens = end
        internals.mark_logits_stale(llm)
        return logits


class EvaluatedPromptSession(NativeContextSession):
    """A session for a prompt that satisfies `is_already_evaluated`.

    The scheduler evaluates the last prompt token to obtain its logits. This session therefore
    reports that token as uncached, and returns the logits that are still in the context.
    """

    def _import_cached_tokens(self) -> None:
        llm = self._llm
        self._table.append_tokens(0, llm.input_ids[: llm.n_tokens - 1].tolist())
        self._last_logits: Logits | None = self._copy_logits(-1)

    def _evaluate_feeds(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        last_logits = self._last_logits
        if last_logits is None:
            return super()._evaluate_feeds(feeds)
        self._last_logits = None
        (feed,) = feeds
        logits = [last_logits] if feed.start in feed.outputs else []
        if len(feed.tokens) > 1:
            remaining_feed = Feed(
                feed.slot, feed.start + 1, feed.tokens[1:], feed.outputs[len(logits) :]
            )
            logits += super()._evaluate_feeds([remaining_feed])[0]
        return [logits]
