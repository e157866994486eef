"""The interfaces that the scheduler requires from a backend, the library that runs the model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from constrain.chat.model import ChatModel, VisionModel
from constrain.decoding.logits import Logits
from constrain.decoding.options import Options
from constrain.matchers.vocabulary import LogitsArray

type LoraScales = Mapping[Path, float]


class Feed(NamedTuple):
    """The tokens to append to one slot of a session in a forward pass."""

    slot: int
    start: int
    """The position of the first token, which equals the slot's current token count."""
    tokens: list[int]
    outputs: list[int]
    """The positions whose logits are requested, in ascending order."""


class Session(Protocol):
    """A model's KV cache, divided into slots that each hold one sequence.

    The scheduler never calls it from two threads at once.
    """

    @property
    def slots(self) -> int:
        """The maximum number of sequences."""

    @property
    def can_rewind(self) -> bool:
        """False for a recurrent state, which can be copied or cleared but not truncated."""

    @property
    def free_cells(self) -> float:
        """The number of additional tokens that all slots together can store, or `math.inf`."""

    def tokens(self, slot: int) -> Sequence[int]:
        """Return the tokens cached in `slot`."""

    def evaluate(self, feeds: Sequence[Feed]) -> Sequence[Sequence[LogitsArray | Logits]]:
        """Run a forward pass. Return, for each feed, a float32 logits array per output position."""

    def truncate(self, slot: int, length: int) -> None:
        """Keep only the first `length` tokens of `slot`."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Copy the first `length` tokens of the slot `source` to the empty slot `target`."""

    def release(self) -> None:
        """End the scheduler's use of the session. The host may cache it and return it again."""


@runtime_checkable
class SlidingWindowSession(Session, Protocol):
    """A rewindable session that may reuse the KV cells behind a sliding attention window."""

    def can_resume(self, slot: int, length: int) -> bool:
        """Return True if `slot` still has every cell that position `length` would attend to."""


class Sampler(Protocol):
    """Samples the tokens of one output."""

    def pick(self, scores: LogitsArray) -> int:
        """Return a sampled index into the logits `scores`. Forbidden tokens are minus infinity.

        If the options set `top_k` and no penalties, `scores` may contain only the top candidates.
        """

    def accept(self, token: int) -> None:
        """Record a sampled or forced token of the output."""


class Host(ChatModel, Protocol):
    """The model interface that `generate` and related functions use. An `Adapter` provides it."""

    @property
    def context_size(self) -> int:
        """The maximum number of tokens in one sequence. Every session must have that capacity."""

    def check(self, options: Options) -> None:
        """Raise `InvalidOption` for options that this host does not support."""

    def sampler(self, options: Options, seed: int) -> Sampler:
        """Return a new sampler for one output."""

    def open_session(self, slots: int, lora: LoraScales) -> Session:
        """Open a session with the adapters `lora` and, if possible, at least `slots` slots.

        A session that cannot rewind should have two additional slots, which cache shared prefixes.
        The scheduler releases a session before it opens another.
        """


@runtime_checkable
class VisionBackend(Host, VisionModel, Protocol):
    """A `Host` that accepts prompts with images."""

    def open_image_session(self, image_inputs: Any, lora: LoraScales) -> Session:
        """Open a single-slot session for the prompt whose encoded images are `image_inputs`."""
