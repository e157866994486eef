"""`ChatConstrained`, a LangChain chat model that calls `constrain.generate`."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pydantic
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

import constrain
from constrain_langchain import messages as conversion
from constrain_langchain.adapter import LangChainAdapter

# LangChain passes these keyword arguments for tracing. They are not generation options.
_TRACING_ARGUMENTS = ("ls_structured_output_format", "structured_output_format", "strict", "stream")
# LangChain requires every chat model to accept these parameters. They have no effect, because there
# is no server and `stream` always streams.
_IGNORED_STANDARD_PARAMETERS = frozenset(("api_key", "max_retries", "streaming"))


class _ChatModelRequest(NamedTuple):
    """The arguments of one `constrain.generate` call, and the destination of its result."""

    constraint: object
    messages: list[dict[str, Any]]
    options: dict[str, Any]
    results: list[constrain.Generation]
    """The `results` of the current activation, or a temporary list if there is none."""

    def record_result(self, generation: constrain.Generation) -> ChatResult:
        self.results.append(generation)
        return ChatResult(
            generations=[ChatGeneration(message=conversion.to_ai_message(generation))]
        )

    def record_chunk(self, chunk: constrain.Chunk) -> ChatGenerationChunk:
        if chunk.generation is not None:
            self.results.append(chunk.generation)
        return ChatGenerationChunk(message=conversion.to_ai_message_chunk(chunk))


def _convert_tool_choice(tool_choice: Any) -> str:
    """Convert LangChain's `tool_choice` to the `choice` argument of `constrain.tools`."""
    if isinstance(tool_choice, dict):
        return str(tool_choice.get("function", tool_choice)["name"])
    if tool_choice is True or tool_choice == "any":
        return "required"
    return tool_choice or "auto"


def _convert_response_format(response_format: Any) -> object:
    """Return the constraint for `response_format`, or None for unconstrained text.

    `response_format` is a constraint, a type, a JSON Schema or an OpenAI response format.
    """
    if response_format == {"type": "json_object"}:
        return {"type": "object"}
    return None if response_format == {"type": "text"} else response_format


class ChatConstrained(BaseChatModel):
    """A LangChain chat model for a local LLM, with constrained tool calls and structured output.

    The constructor and each call also accept any other option of `constrain.generate`.
    """

    llm: Any = pydantic.Field(exclude=True, repr=False)
    """A `Llama`, or a transformers pipeline or model. Several wrappers can share it."""
    temperature: float | None = None
    max_tokens: int | None = None
    stop: list[str] | None = None
    timeout: float | None = None
    """The time limit for each response in seconds, measured from the start of its decoding."""
    options: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Additional options for `constrain.generate`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _collect_options(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Move the `arguments` that are not Pydantic fields into `options`, and validate them."""
        fields = {name: value for name, value in arguments.items() if name in cls.model_fields}
        option_names = arguments.keys() - fields.keys() - _IGNORED_STANDARD_PARAMETERS
        options = arguments.get("options", {}) | {name: arguments[name] for name in option_names}
        constrain.check_options(
            sampling={name: value for name, value in options.items() if name != "tokenizer"}
        )
        return fields | {"options": options}

    @property
    def _llm_type(self) -> str:
        return "constrain"

    @property
    def _model_name(self) -> str:
        model = getattr(self.llm, "model_path", None) or getattr(self.llm, "model", self.llm)
        return str(getattr(model, "name_or_path", model))

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The parameters that identify this model in LangChain's cache keys."""
        return {"model_name": self._model_name, **self._get_default_options()}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop or self.stop, **kwargs)
        params["ls_provider"] = "constrain"
        params["ls_model_name"] = kwargs.get("model", self._model_name)
        return params

    def _get_default_options(self) -> dict[str, Any]:
        fields = {
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "stop": self.stop,
            "time_limit": self.timeout,
        }
        return {name: value for name, value in fields.items() if value is not None} | self.options

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Return a runnable in which the model can call `tools`.

        Args:
            tools: Tool definitions in any format that LangChain accepts.
            tool_choice: "auto", "any", "none" or a tool's name.
            kwargs: `parallel_tool_calls`, `response_format` for a response without tool calls, and
                options of `constrain.generate`.
        """
        definitions = [convert_to_openai_tool(tool) for tool in tools]
        if "ls_structured_output_format" in kwargs:
            # `with_structured_output` parses only the first tool call.
            kwargs.setdefault("parallel_tool_calls", False)
        for definition in definitions:
            # Validate each tool separately: LangChain allows binding duplicate names, so that
            # error is deferred until the model is called.
            constrain.tools([definition])
        return self.bind(tools=definitions, tool_choice=tool_choice, **kwargs)

    def with_structured_output(
        self, schema: dict[str, Any] | type, *, include_raw: bool = False, **kwargs: Any
    ) -> Runnable[LanguageModelInput, dict[str, Any] | pydantic.BaseModel]:
        """Return a runnable whose output is valid for `schema`. A JSON Schema needs no title."""
        is_unnamed = isinstance(schema, dict) and not schema.keys() & {"title", "name", "function"}
        if isinstance(schema, dict) and is_unnamed:
            schema = {"title": "Answer", **schema}
        return super().with_structured_output(schema, include_raw=include_raw, **kwargs)

    def _build_request(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        tools: Sequence[Any] = (),
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
        response_format: Any = None,
        **call_options: Any,
    ) -> _ChatModelRequest:
        """Combine the model's options, the current activation and the call's arguments."""
        activation = constrain.Dispatcher(self.llm, LangChainAdapter().install).current()
        constraint = _convert_response_format(response_format)
        if activation is not None:
            if constraint is not None:
                raise constrain.InvalidOption(
                    "response_format clashes with the active constraint; remove response_format, "
                    "or call the model outside constrain.activate"
                )
            constraint = activation.constraint
        if tools:
            constraint = constrain.tools(
                tools,
                choice=_convert_tool_choice(tool_choice),
                parallel=parallel_tool_calls,
                answer=constraint,
            )
        options = self._get_default_options() | (activation.options if activation else {})
        options |= {
            name: value for name, value in call_options.items() if name not in _TRACING_ARGUMENTS
        }
        if stop is not None:
            options["stop"] = stop
        results = activation.results if activation else []
        return _ChatModelRequest(
            constraint, conversion.convert_messages(messages), options, results
        )

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        request = self._build_request(messages, stop, **kwargs)
        return request.record_result(
            constrain.generate(self.llm, request.constraint, request.messages, **request.options)
        )

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        request = self._build_request(messages, stop, **kwargs)
        generation = await constrain.agenerate(
            self.llm, request.constraint, request.messages, **request.options
        )
        return request.record_result(generation)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        request = self._build_request(messages, stop, **kwargs)
        chunks = constrain.stream(self.llm, request.constraint, request.messages, **request.options)
        with contextlib.closing(chunks):
            yield from map(request.record_chunk, chunks)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        request = self._build_request(messages, stop, **kwargs)
        chunks = constrain.astream(
            self.llm, request.constraint, request.messages, **request.options
        )
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield request.record_chunk(chunk)
