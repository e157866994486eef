"""Logits processors that users pass directly to a backend.

A backend does not signal the start of a generation. A sequence is therefore treated as a new prompt
unless it extends a previous sequence by one allowed token.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from constrain.backends.prefix_cursors import PrefixCursorCache, TokenTuple
from constrain.decoding.masking import create_single_token_logits
from constrain.decoding.truncation import warn_closed_early
from constrain.engine.host_cursor import Cursor
from constrain.errors import GenerationFailed
from constrain.matchers.vocabulary import LogitsArray

type CursorFactory = Callable[[], Cursor]

_RETAINED_BEAM_COUNT = 32


def _mask_logits(cursor: Cursor, logits: LogitsArray, ranked: bool = True) -> LogitsArray:
    """Mask `logits`. Raise `GenerationFailed` if the last token cannot complete the output."""
    masked_logits = cursor.restrict(logits, ranked=ranked)
    if cursor.max_tokens is not None and len(cursor.tokens) + 1 >= cursor.max_tokens:
        # The processor is not called after the last token, so it must validate the output now.
        final_cursor = cursor.fork()
        final_cursor.advance(int(masked_logits.argmax()))
        if (
            not final_cursor.ended
            and not final_cursor.must_end()
            and not (final_cursor.may_close and final_cursor.can_end())
        ):
            message = f"the output is unfinished after {cursor.max_tokens} tokens"
            raise GenerationFailed(f"{message}: max_tokens ran out", cursor.text)
        cursor.steered |= not final_cursor.ended and not final_cursor.must_end()
    if cursor.closing and not cursor.warned:
        cursor.warned = True
        warn_closed_early()
    return masked_logits


class _PromptContinuations:
    """The outputs observed after one prompt, and their cursors."""

    def __init__(self, create_cursor: CursorFactory) -> None:
        self._cursor_cache = PrefixCursorCache(create_cursor)
        self._output_hashes = set[int]()

    def find_cursor(self, output: TokenTuple) -> Cursor | None:
        """Return the cursor after `output`, or None unless it validly extends an observed one."""
        if output and hash(output[:-1]) not in self._output_hashes:
            return None
        cursor = self._cursor_cache.resolve_cursors([output], _RETAINED_BEAM_COUNT)[0]
        if cursor is not None:
            self._output_hashes.add(hash(output))
        return cursor


class _PromptHistory:
    """An LRU cache of the prompts of a batch."""

    def __init__(self, create_cursor: CursorFactory) -> None:
        self._create_cursor = create_cursor
        self._prompts = dict[TokenTuple, _PromptContinuations]()

    def resolve_cursor(self, sequence: TokenTuple, row_count: int) -> Cursor:
        """Return the cursor after `sequence`, which is a new prompt if it continues no other."""
        prefixes = (sequence[:length] for length in sorted(set(map(len, self._prompts))))
        matching_prompts = [prefix for prefix in prefixes if prefix in self._prompts]
        for prompt in matching_prompts:
            continuations = self._prompts[prompt] = self._prompts.pop(prompt)
            if len(prompt) < len(sequence) and (
                cursor := continuations.find_cursor(sequence[len(prompt) :])
            ):
                return cursor
        # Finished rows, pruned beams and rejected drafts also reach this point. The backend
        # discards their tokens, so a new cursor is harmless unless the real prompt is evicted.
        if sequence not in self._prompts:
            self._prompts[sequence] = _PromptContinuations(self._create_cursor)
        while len(self._prompts) > 4 * row_count + _RETAINED_BEAM_COUNT:
            del self._prompts[next(iter(self._prompts))]
        cursor = self._prompts[sequence].find_cursor(())
        assert cursor is not None
        return cursor


class ConstraintLogitsProcessor:
    """Masks one NumPy row of logits (llama-cpp-python) or a batched tensor (transformers)."""

    def __init__(self, create_cursor: CursorFactory) -> None:
        self._create_cursor = create_cursor
        self._thread_state = threading.local()
        self._end_token = create_cursor().vocabulary.end_tokens[0]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not isinstance(scores, np.ndarray):
            from constrain.backends.transformers.masking import mask_rows

            history = vars(self._thread_state).setdefault(
                "prompts", _PromptHistory(self._create_cursor)
            )
            sequences = [tuple(row) for row in input_ids.tolist()]
            return mask_rows(
                scores,
                lambda row_index, logits: _mask_logits(
                    history.resolve_cursor(sequences[row_index], len(sequences)), logits
                ),
            )
        try:
            return _mask_logits(self._update_cursor(np.array(input_ids, np.intc)), scores)
        except BaseException:
            # llama-cpp-python prints the error and continues sampling, so force the end token.
            self._thread_state.cursor = None
            scores[:] = create_single_token_logits(self._end_token, len(scores))
            raise

    def _update_cursor(self, sequence: Any) -> Cursor:
        """Advance this thread's cursor to `sequence`, or replace it if that is a new prompt."""
        cursor: Cursor | None = getattr(self._thread_state, "cursor", None)
        previous_bytes = getattr(self._thread_state, "sequence", None)
        current_bytes = sequence.tobytes()
        if (
            cursor is not None
            and current_bytes[:-4] == previous_bytes
            and cursor.allows(token := int(sequence[-1]))
        ):
            cursor.advance(token)
        elif cursor is not None and (current_bytes != previous_bytes or cursor.can_end()):
            cursor = None
        if cursor is None or cursor.ended:
            cursor = self._create_cursor()
        self._thread_state.cursor = cursor
        self._thread_state.sequence = current_bytes
        return cursor


class PrefixAllowedTokensFunction:
    """A `prefix_allowed_tokens_fn` for transformers, which lists the allowed next tokens."""

    def __init__(self, create_cursor: CursorFactory) -> None:
        self._create_cursor = create_cursor
        self._thread_state = threading.local()

    def __call__(self, batch_id: int, input_ids: Any) -> list[int]:
        history = vars(self._thread_state).setdefault(
            f"row {batch_id}", _PromptHistory(self._create_cursor)
        )
        sequence = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
        cursor = history.resolve_cursor(tuple(sequence), row_count=1)
        masked_logits = _mask_logits(
            cursor, np.zeros(len(cursor.vocabulary), np.float32), ranked=False
        )
        allowed_tokens: list[int] = np.flatnonzero(masked_logits == 0).tolist()
        return allowed_tokens
