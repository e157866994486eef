"""A cursor cache for backends that pass complete sequences to a hook, in arbitrary order."""

from collections import Counter
from collections.abc import Callable, Sequence

from constrain.decoding.masked_steps import MaskedStep
from constrain.engine.host_cursor import Cursor
from constrain.errors import GenerationFailed

type TokenTuple = tuple[int, ...]


class PrefixCursorCache:
    """Cursors keyed by output tokens, because beams change rows and drafts are rolled back."""

    def __init__(self, create_cursor: Callable[[], Cursor]) -> None:
        self._create_cursor = create_cursor
        self._cursors: dict[TokenTuple, Cursor] = {}
        self._force_completed_outputs: set[TokenTuple] = set()
        # A replay has no logits, so the state that was derived from them is stored per output.
        self._masked_steps_by_output: dict[TokenTuple, tuple[MaskedStep, ...]] = {}

    def resolve_cursors(
        self, outputs: Sequence[TokenTuple], retained_cursor_count: int = 0
    ) -> list[Cursor | None]:
        """Return the cursor after each output, or None if it ended or has a forbidden token.

        All other cursors are evicted, except the most recent `retained_cursor_count`.
        """
        unique_outputs = dict.fromkeys(outputs)
        child_counts = Counter(
            output[:-1] for output in unique_outputs if output and output not in self._cursors
        )
        new_cursors: dict[TokenTuple, Cursor] = {}
        for output in unique_outputs:
            cursor = self._cursors.get(output)
            if cursor is None:
                parent = self._cursors.get(output[:-1]) if output else None
                child_counts[output[:-1]] -= 1
                if parent is None:
                    cursor = self._replay_output(output)
                elif parent.allows(output[-1]):
                    is_parent_shared = (
                        retained_cursor_count
                        or child_counts[output[:-1]]
                        or output[:-1] in unique_outputs
                    )
                    cursor = parent.fork() if is_parent_shared else parent
                    self._advance_cursor(cursor, output)
            if cursor is not None:
                new_cursors[output] = cursor
        retained_entries = (
            list(self._cursors.items())[-retained_cursor_count:] if retained_cursor_count else []
        )
        self._cursors = dict(retained_entries) | new_cursors
        return [
            None if (result := new_cursors.get(output)) is None or result.ended else result
            for output in outputs
        ]

    def _advance_cursor(self, cursor: Cursor, output: TokenTuple) -> None:
        """Advance `cursor` by the last token of `output`, and record the state for a replay."""
        was_force_completed = cursor.steered
        step_index = len(cursor.tokens)
        cursor.advance(output[-1])
        if cursor.steered and not was_force_completed:
            self._force_completed_outputs.add(output)
        if cursor.masked_steps and cursor.masked_steps[-1].step_index == step_index:
            self._masked_steps_by_output[output] = cursor.masked_steps

    def _replay_output(self, output: TokenTuple) -> Cursor | None:
        cursor = self._create_cursor()
        if not all(
            self._try_replay_token(cursor, output[: index + 1]) for index in range(len(output))
        ):
            return None
        return cursor

    def _try_replay_token(self, cursor: Cursor, output: TokenTuple) -> bool:
        """Advance `cursor` by the last token of `output`. Return False if it is forbidden."""
        if not cursor.allows(output[-1]):
            return False
        cursor.advance(output[-1])
        cursor.steered |= output in self._force_completed_outputs
        cursor.masked_steps = self._masked_steps_by_output.get(output, cursor.masked_steps)
        return True

    def build_final_cursor(self, output: TokenTuple, unpadded_length: int) -> Cursor:
        """Return the cursor after a returned `output`, which may be padded past `unpadded_length`.

        Raise `GenerationFailed` if `output` contains a forbidden token.
        """
        parent = self._cursors.get(output[:-1]) if output else None
        cursor = parent.fork() if parent else self._create_cursor()
        for index in range(len(output) - 1 if parent else 0, len(output)):
            if cursor.ended or (index >= unpadded_length and not cursor.allows(output[index])):
                break
            if not self._try_replay_token(cursor, output[: index + 1]):
                raise GenerationFailed(
                    f"the backend returned token {output[index]}, which the constraint forbids at "
                    f"index {index}: a generation option overrode the mask, or "
                    "num_return_sequences exceeds the number of valid outputs",
                    cursor.text,
                )
        return cursor
