"""The library's exception and warning classes."""

import importlib
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from constrain.results import Generation, Spoil


class ConstrainError(Exception):
    """The base class of every exception that this library raises."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Default unpickling passes the message to __init__, but several subclasses take other
        # arguments and format the message themselves.
        return _restore_error, (type(self), self.args), vars(self)


def _restore_error(error_class: type[ConstrainError], args: tuple[Any, ...]) -> ConstrainError:
    return error_class.__new__(error_class, *args)


class InvalidConstraint(ConstrainError, ValueError):
    """A constraint is malformed, unsatisfiable or cannot be enforced.

    `pointer` is the JSON pointer of the error in a schema. `line` and `column` are its position in
    a regex or a grammar.
    """

    def __init__(
        self,
        reason: str,
        *,
        pointer: str | None = None,
        line: int | None = None,
        column: int | None = None,
    ) -> None:
        self.pointer = pointer
        self.line = line
        self.column = column
        if pointer is not None:
            reason = f"{pointer or '(root)'}: {reason}"
        elif line is not None:
            reason = f"line {line}, column {column or 1}: {reason}"
        super().__init__(reason)


class UnenforceableRegex(InvalidConstraint):
    """A regex is well formed, but has a construct that a token mask cannot enforce."""

    def __init__(self, construct: str) -> None:
        super().__init__(
            f"{construct} cannot be enforced while decoding; remove it from the pattern"
        )


class UnsupportedModel(ConstrainError, ValueError):
    """An object cannot be constrained, or a model cannot be loaded."""


class ModelClosed(UnsupportedModel):
    """The model was closed before or during a call."""

    def __init__(self) -> None:
        super().__init__("this model has been closed")


class InvalidOption(ConstrainError, ValueError):
    """An option is unknown, out of range or not supported by the backend."""


class InvalidInput(ConstrainError, ValueError):
    """An input file cannot be read, or its format is ambiguous."""


class CannotResume(ConstrainError):
    """An output file is in use, or this run is not allowed to append to it."""


class _ErrorWithText(ConstrainError):
    def __init__(self, reason: str, text: str = "") -> None:
        super().__init__(reason)
        self.text = text


# Not a ValueError, because frameworks such as LlamaIndex suppress those around a model call.
class InvalidOutput(_ErrorWithText):
    """The output in `text` does not satisfy the constraint."""


class SpoiledValue(InvalidOutput):
    """The token mask truncated, padded or altered a value that the model was generating."""

    def __init__(self, generation: Generation, spoils: Sequence[Spoil]) -> None:
        reasons = "; ".join(map(str, spoils))
        remedies = _format_remedies(spoils, generation.prompt)
        InvalidOutput.__init__(self, f"{reasons}. {remedies}", generation.text)
        self.generation = generation
        """The valid output that contains the distorted value. Its `overruled` has the pointer."""
        self.spoils = tuple(spoils)
        """One entry per distorted value, with its `pointer`, the unconstrained value (`meant`),
        the generated value (`written`) and the `reason`."""

    @property
    def overruled(self) -> dict[str, float]:
        """The value of `generation.overruled`."""
        return self.generation.overruled


def _format_remedies(distortions: Sequence[Spoil], prompt: str) -> str:
    """Return the specific remedies if all `distortions` have one, and otherwise generic ones."""
    if all(distortion.remedy for distortion in distortions):
        return " ".join(dict.fromkeys(distortion.remedy for distortion in distortions))
    remedies = [
        'Widen the constraint, or pass on_spoiled="keep".',
        "If the model should compose the value, annotate the field with constrain.OwnWords.",
    ]
    unconstrained_texts = (
        str(distortion.meant)
        for distortion in distortions
        if not isinstance(distortion.meant, list | dict)
    )
    if any(
        not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", prompt) for text in unconstrained_texts
    ):
        remedies.append("If the prompt can omit the value, make it optional, as in int | None.")
    return " ".join(remedies)


class OutOfRetries(InvalidOutput):
    """Every attempt was rejected. Each item of `attempts` has the attempt's `text` and `error`."""

    def __init__(self, attempts: Sequence[Generation]) -> None:
        lines = [
            f"attempt {attempt_number} generated {attempt.text!r:.200}: {attempt.error}"
            for attempt_number, attempt in enumerate(attempts, start=1)
        ]
        reason = "\n".join(["no attempt was valid", *lines])
        InvalidOutput.__init__(self, reason, attempts[-1].text)
        self.attempts = list(attempts)


class UnrepairedDistortion(SpoiledValue, OutOfRetries):
    """The token mask distorted a value, and no retry repaired it."""

    def __init__(self, distortion_error: SpoiledValue, attempts: Sequence[Generation]) -> None:
        SpoiledValue.__init__(self, distortion_error.generation, distortion_error.spoils)
        if len(attempts) > 1:
            last_attempt = attempts[-1]
            self.args = (
                f"{self}\nThe last retry generated {last_attempt.text!r:.200}: "
                f"{last_attempt.error}",
            )
        self.attempts = list(attempts)


class GenerationFailed(_ErrorWithText):
    """Generation could not complete a valid output. `text` is the partial output."""


class BackEndFailed(GenerationFailed):
    """The model's backend failed, for a reason unrelated to the prompt and the constraint."""


class OutOfMemory(BackEndFailed):
    """The device has insufficient memory for a forward pass. The session remains usable."""


class OutOfTokens(GenerationFailed):
    """Generation reached `max_tokens` or the context size before the output was complete."""

    def __init__(self, reason: str, text: str, generation: Generation) -> None:
        super().__init__(reason, text)
        self.generation = generation
        """The partial output. Its `value` is None."""


class PromptTooLong(GenerationFailed):
    """The prompt of `size` tokens leaves too few of the `context` tokens for the output."""

    def __init__(self, size: int, context: int) -> None:
        super().__init__(
            f"the prompt has {size} tokens and the context holds {context}, which leaves too few "
            "tokens for the output; increase n_ctx (--n-ctx)"
        )


class UntokenizableConstraint(UnsupportedModel, InvalidConstraint):
    """The vocabulary cannot encode characters that the constraint requires.

    The cause can be either the model or the constraint.
    """


class MissingExtra(ConstrainError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, module: str | None, extra: str) -> None:
        super().__init__(
            f"{module} is not installed; install the '{extra}' extra with "
            f"pip install '.[{extra}]' in a clone of constrain-llm"
        )


class ClosedEarlyWarning(UserWarning):
    """The token budget forced the completion of the output, which can contain arbitrary values."""


class EmptySchemaWarning(UserWarning):
    """None of a schema's keys is a validation keyword, so the schema accepts any JSON."""


class InputWarning(UserWarning):
    """An input file was parsed with a heuristic, or a part of it could not be read."""


class LowCoverageWarning(UserWarning):
    """The labels have a low total probability, so their normalized probabilities are unreliable."""


def import_optional_module(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise `MissingExtra` with the name of the `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingExtra(error.name, extra) from error
