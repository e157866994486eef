"""The options of `generate` and related functions, named as in llama-cpp-python if possible."""

import difflib
import functools
import math
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    TypedDict,
    get_args,
    get_type_hints,
)

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, StrictBool

from constrain.constraints.base import Constraint
from constrain.decoding.speculative.proposers import TokenPredictor
from constrain.decoding.truncation import OnBudget, OnSpoiled
from constrain.errors import InvalidOption

SamplerName = Literal["penalties", "top_k", "typical_p", "top_p", "min_p", "temperature"]
Dialect = Literal[
    "constrain", "llama.cpp", "vllm", "sglang", "ollama", "lmstudio", "openai", "other"
]
DEFAULT_BATCH_SIZE = 16
"""A larger batch costs less per sequence, but uses more memory and has a higher latency."""
MAX_BATCH_SIZE = 256


def _normalize_stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(strings):
        raise ValueError("a stop string cannot be empty; remove it from stop")
    return strings


# Pydantic has no validator for Collection, so the value is validated as a tuple.
_AS_TOKEN_IDS = pydantic.GetPydanticSchema(
    lambda _, generate_schema: generate_schema(tuple[NonNegativeInt, ...])
)
_AS_PATHS = pydantic.GetPydanticSchema(
    lambda _, generate_schema: generate_schema(dict[Path, float] | None)
)
_NONE_AS_EMPTY_DICT = BeforeValidator(lambda value: value or {})


class ReplyOptions(TypedDict, total=False):
    """The options that `activate` also accepts. Each `Field` has the default and the range."""

    on_budget: Annotated[OnBudget, Field("raise")]
    """When tokens run out, "raise", or "close" the output with a forced valid suffix."""
    on_spoiled: Annotated[OnSpoiled, Field("raise")]
    """When the mask truncates, pads or changes a value, "raise" `SpoiledValue`, or "keep" it."""
    answer_first: Annotated[Literal["auto"] | StrictBool, Field("auto")]
    """With "auto", answer resolution runs if the mask forbids the model's top token, unless the
    value is an object or a list. True always starts with a free answer, and False only masks."""
    time_limit: Annotated[float | None, Field(None, gt=0)]
    """The timeout for each output in seconds, measured from the start of its decoding."""
    thinking: Annotated[bool | None, Field(None)]
    """Enables or disables reasoning. In `generate`, it makes a str prompt a user message."""
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Field(None)]
    """Chat template variables. In `generate`, they make a str prompt a user message."""


class DecodingOptions(ReplyOptions, total=False):
    max_tokens: Annotated[int | None, Field(None, gt=0)]
    """The output's token budget. The default is the remaining context length."""
    cancel: Annotated[threading.Event | None, Field(None)]
    """Setting this event cancels the call within one decoding step."""
    stop: Annotated[str | Sequence[str] | None, Field(()), AfterValidator(_normalize_stop_strings)]
    """Strings that end an unconstrained output."""
    temperature: Annotated[float, Field(0.8, ge=0)]
    """The sampling temperature. 0 selects greedy decoding."""
    dynatemp_range: Annotated[float, Field(0.0, ge=0)]
    """The maximum entropy-based change of the temperature. llama.cpp only."""
    dynatemp_exponent: Annotated[float, Field(1.0, gt=0)]
    """The exponent that maps entropy to temperature. llama.cpp only."""
    top_k: Annotated[int, Field(40, ge=0)]
    """Samples from this many top tokens. 0 disables the filter."""
    top_p: Annotated[float, Field(0.95, ge=0, le=1)]
    """Samples from the top tokens with this cumulative probability."""
    min_p: Annotated[float, Field(0.05, ge=0, le=1)]
    """Excludes tokens below this fraction of the top token's probability."""
    typical_p: Annotated[float, Field(1.0, ge=0, le=1)]
    """The probability mass of locally typical sampling. 1 disables the filter."""
    min_keep: Annotated[int, Field(1, ge=0)]
    """The minimum number of tokens that each filter retains."""
    mirostat_mode: Annotated[Literal[0, 1, 2], Field(0)]
    """The Mirostat version, or 0 to disable Mirostat. llama.cpp only."""
    mirostat_tau: Annotated[float, Field(5.0)]
    """Mirostat's target entropy."""
    mirostat_eta: Annotated[float, Field(0.1)]
    """Mirostat's learning rate."""
    repeat_penalty: Annotated[float, Field(1.0, gt=0)]
    """Divides the logit of each recent token. 1 disables the penalty."""
    frequency_penalty: Annotated[float, Field(0.0)]
    """Subtracted from a token's logit once per recent occurrence."""
    presence_penalty: Annotated[float, Field(0.0)]
    """Subtracted once from the logit of each recent token."""
    repeat_last_n: Annotated[int, Field(64, ge=0)]
    """The number of recent tokens that the penalties consider."""
    samplers: Annotated[Sequence[SamplerName], Field(get_args(SamplerName)), AfterValidator(tuple)]
    """The samplers to apply, in order."""
    logit_bias: Annotated[Mapping[NonNegativeInt, float] | None, Field({}), _NONE_AS_EMPTY_DICT]
    """Values to add to the logits, by token id."""
    banned_tokens: Annotated[Collection[int], _AS_TOKEN_IDS, Field(())]
    """Token ids that never appear in the output."""
    seed: Annotated[int | None, Field(None, ge=0, lt=2**32 - 1)]
    """The random seed, for reproducible sampling."""
    system_prompt: Annotated[str | None, Field(None)]
    """A system message to prepend. It makes a str prompt a user message."""
    show_constraint: Annotated[bool, Field(False)]
    """Describes the constraint in the prompt, like `@returns`. It makes a str a user message."""
    chat_template: Annotated[str | None, Field(None)]
    """A Jinja template that replaces the model's. It makes a str prompt a user message."""
    lora: Annotated[Mapping[str, float] | Mapping[Path, float] | None, _AS_PATHS, Field(None)]
    """The path and scale of each GGUF adapter for this call. llama.cpp only."""
    cache_salt: Annotated[str | None, Field(None, min_length=1)]
    """Shares cached prefixes and draft statistics only with calls that have the same value."""
    logprobs: Annotated[int | None, Field(None, ge=0)]
    """Fills `Generation.tokens`, with this many alternatives per token."""
    input_logprobs: Annotated[int | None, Field(None, ge=0)]
    """Fills `Generation.input_tokens`, with this many alternatives per token."""
    draft: Annotated[TokenPredictor | None, Field(None)]
    """The predictor that proposes draft tokens for speculative decoding."""
    jump_forward: Annotated[bool, Field(True)]
    """Evaluates text that the constraint forces in a single forward pass."""


class ValidatedOptions(
    pydantic.BaseModel, frozen=True, extra="forbid", arbitrary_types_allowed=True
):
    """Internal: validated options as attributes, with defaults applied."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@functools.cache
def create_options_model(options_type: type) -> type[ValidatedOptions]:
    """Return the Pydantic model that validates the options of the TypedDict `options_type`."""
    fields = get_type_hints(options_type, include_extras=True)
    return pydantic.create_model(options_type.__name__, __base__=ValidatedOptions, **fields)


if TYPE_CHECKING:
    _DecodingFields = ValidatedOptions
else:
    _DecodingFields = create_options_model(DecodingOptions)


class Options(_DecodingFields, frozen=True):
    """The validated options of one call, with defaults applied, as passed to a `Host`.

    Each key of `GenerateOptions` is an attribute, except the keys that select the model.
    """

    @property
    def has_penalties(self) -> bool:
        """True if a repetition, frequency or presence penalty is enabled."""
        return (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    @property
    def never_sampled(self) -> list[int]:
        """The ids in `banned_tokens`, and those with a `logit_bias` of minus infinity."""
        bias_banned_tokens = [token for token, bias in self.logit_bias.items() if bias == -math.inf]
        return [*self.banned_tokens, *bias_banned_tokens]


def create_unknown_option_error(name: str, valid_names: list[str]) -> InvalidOption:
    close_matches = difflib.get_close_matches(name, valid_names, n=1)
    hint = (
        f"did you mean {close_matches[0]!r}?"
        if close_matches
        else f"the options are {', '.join(valid_names)}"
    )
    return InvalidOption(f"unknown option {name!r}; {hint}")


def validate_batch_size(batch_size: int) -> None:
    if not isinstance(batch_size, int) or not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InvalidOption(f"batch_size must be from 1 to {MAX_BATCH_SIZE}, not {batch_size!r}")


def validate_dialect(dialect: Dialect | None) -> Dialect | None:
    if dialect not in (None, *get_args(Dialect)):
        valid_dialects = ", ".join(map(repr, get_args(Dialect)))
        raise InvalidOption(f"dialect must be one of {valid_dialects}, not {dialect!r}")
    return dialect


def validate_stop_strings(options: Options, constraint: Constraint) -> None:
    if options.stop and not constraint.is_unconstrained:
        raise InvalidOption(
            f"stop={options.stop!r} requires constraint=None, because a stop string "
            "can truncate a constrained output"
        )


def validate_options[V: ValidatedOptions](
    user_options: Mapping[str, Any], options_model: type[V]
) -> V:
    """Return `user_options` as an `options_model`. Raises `InvalidOption` for a bad option."""
    for name in user_options.keys() - options_model.model_fields.keys():
        raise create_unknown_option_error(name, list(options_model.model_fields))
    try:
        return options_model(**user_options)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        raise InvalidOption(
            f"{first_error['loc'][0]}={first_error['input']!r}: {first_error['msg']}"
        ) from None


def parse_options(user_options: Mapping[str, Any]) -> Options:
    return validate_options(user_options, Options)
