"""Pydantic models of the request bodies. An undeclared parameter is rejected."""

from typing import Annotated, Any, Literal, NamedTuple, cast

import pydantic
from pydantic import Field, NonNegativeInt, PositiveInt

import constrain

MAX_CHOICES = 16
_MAX_TOP_LOGPROBS = 20
_SEED_MODULUS = 2**32 - 1
_DEFAULT_COMPLETION_TOKENS = 16
"""OpenAI's default. Applies only without a constraint, where a base model rarely emits EOS."""
_REASONING_FLAG_NAMES = ("enable_thinking", "thinking")
_CACHE_SALT_PARAMETERS = ("cache_salt", "prompt_cache_key", "user")
_PASSTHROUGH_OPTIONS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "frequency_penalty",
    "presence_penalty",
    "repeat_penalty",
    "stop",
    "on_budget",
    "on_spoiled",
    "answer_first",
}
_IGNORED_PARAMETERS = {
    "model",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "verbosity",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",
}
"""Accepted but ignored: none has an observable effect on the output, and there is one model."""

TopLogprobCount = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]
_TokenId = Annotated[int, Field(strict=True, ge=0)]
JsonSchemaParameter = dict[str, Any] | str | bool
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class RequestedConstraint(NamedTuple):
    """The compiled constraint of a request, or None for unconstrained text."""

    constraint: constrain.Constraint | None
    has_specific_schema: bool
    """True if the answer has a JSON Schema that is more specific than `{"type": "object"}`."""


class RequestModel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _remove_null_and_ignored_parameters(cls, parameters: Any) -> Any:
        if not isinstance(parameters, dict):
            return parameters
        ignored_names = _IGNORED_PARAMETERS - cls.model_fields.keys()
        return {
            name: value
            for name, value in parameters.items()
            if value is not None and name not in ignored_names
        }


class StreamOptions(RequestModel):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class StructuredOutputs(RequestModel):
    """vLLM's `structured_outputs` parameter, extended with `template`."""

    json_schema: JsonSchemaParameter | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None
    template: TemplateParameter | None = None


class TemplateParameter(RequestModel):
    text: str
    holes: dict[str, StructuredOutputs]


class ChatTemplateVariables(RequestModel):
    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: ReasoningEffort | None = None


class RequestMessage(pydantic.BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[MessageToolCall] | None = None


class MessageToolCall(pydantic.BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: dict[str, Any]


class ToolParameter(RequestModel):
    type: Literal["function"]
    function: dict[str, Any]


class FunctionName(RequestModel):
    name: str


class NamedToolChoice(RequestModel):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice] = Field(min_length=1)


class AllowedToolsChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CommonParameters(RequestModel):
    """The parameters that every generation route accepts."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=pydantic.AliasChoices("repeat_penalty", "repetition_penalty")
    )
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = {}

    on_budget: Literal["raise", "close"] | None = None
    on_spoiled: Literal["raise", "keep"] | None = None
    answer_first: Literal["auto"] | pydantic.StrictBool | None = None
    max_reasoning_tokens: NonNegativeInt | None = None

    cache_salt: str | None = Field(None, min_length=1)
    prompt_cache_key: str | None = None
    user: str | None = None

    structured_outputs: StructuredOutputs = StructuredOutputs()
    grammar: str | None = None
    json_schema: JsonSchemaParameter | None = None

    def get_cache_salt(self) -> str | None:
        """Return the salt from the first of `_CACHE_SALT_PARAMETERS` that is set, or None.

        The salt includes the parameter's name, so that no `user` can match a secret `cache_salt`.
        """
        for name in _CACHE_SALT_PARAMETERS:
            if value := getattr(self, name):
                return f"{name}={value}"
        return None


class CommonChatParameters(CommonParameters):
    parallel_tool_calls: bool = True
    top_logprobs: TopLogprobCount = 0
    chat_template_kwargs: ChatTemplateVariables = ChatTemplateVariables()
    show_schema: bool = True


class GenerationBody(CommonParameters):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    response_format: dict[str, Any] | None = None

    @property
    def has_logprobs(self) -> bool:
        raise NotImplementedError

    def get_prompts(self) -> list[Any]:
        raise NotImplementedError

    def build_options(
        self, choice_index: int, requested_constraint: RequestedConstraint
    ) -> constrain.GenerateOptions:
        """Return the generation options for output `choice_index` of a prompt's `n` outputs."""
        options = self.model_dump(include=_PASSTHROUGH_OPTIONS, exclude_none=True)
        options["max_tokens"] = self.max_completion_tokens or self.max_tokens
        options["logit_bias"] = self.logit_bias
        options["cache_salt"] = self.get_cache_salt()
        if self.top_k == -1:
            # In vLLM, -1 disables top-k sampling.
            options["top_k"] = 0
        if self.seed is not None:
            options["seed"] = (self.seed + choice_index) % _SEED_MODULUS
        return cast("constrain.GenerateOptions", options)


class ChatBody(GenerationBody, CommonChatParameters):
    messages: list[RequestMessage] = Field(min_length=1)
    tools: list[ToolParameter] = []
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
    logprobs: bool = False
    modalities: list[Literal["text"]] = []
    reasoning_effort: ReasoningEffort | None = None

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    def get_prompts(self) -> list[Any]:
        return [[message.model_dump() for message in self.messages]]

    def build_options(
        self, choice_index: int, requested_constraint: RequestedConstraint
    ) -> constrain.GenerateOptions:
        options = super().build_options(choice_index, requested_constraint)
        if self.has_logprobs:
            options["logprobs"] = self.top_logprobs
        variables = self.chat_template_kwargs.model_dump(exclude_none=True)
        if self.reasoning_effort is not None:
            # Most templates support only a boolean flag. Some frameworks send "none" by default, so
            # that value is not an error for a model whose reasoning cannot be disabled.
            explicit_flags = [
                variables[name] for name in _REASONING_FLAG_NAMES if name in variables
            ]
            enable_reasoning = (
                all(explicit_flags) if explicit_flags else self.reasoning_effort != "none"
            )
            reasoning_flags = dict.fromkeys(_REASONING_FLAG_NAMES, enable_reasoning)
            variables = {"reasoning_effort": self.reasoning_effort, **reasoning_flags, **variables}
        options["chat_template_kwargs"] = variables
        options["show_constraint"] = self.show_schema and requested_constraint.has_specific_schema
        return options


class CompletionBody(GenerationBody):
    prompt: str | Annotated[list[_TokenId] | list[str] | list[list[_TokenId]], Field(min_length=1)]
    logprobs: TopLogprobCount | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs is not None

    def get_prompts(self) -> list[Any]:
        is_single_prompt = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single_prompt else list(self.prompt)

    def build_options(
        self, choice_index: int, requested_constraint: RequestedConstraint
    ) -> constrain.GenerateOptions:
        options = super().build_options(choice_index, requested_constraint)
        options["logprobs"] = self.logprobs
        if options["max_tokens"] is None and requested_constraint.constraint is None:
            options["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
        return options
