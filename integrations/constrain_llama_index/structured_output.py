"""`structured`, which creates an LLM view with constrained structured output and tool calls."""

from contextvars import ContextVar
from typing import Any, Literal, cast

import wrapt
from llama_index.core.agent.workflow import AgentWorkflow, BaseWorkflowAgent
from llama_index.core.instrumentation.events import llm as events
from llama_index.core.llms import LLM
from llama_index.core.output_parsers import SelectionOutputParser
from llama_index.core.program import LLMTextCompletionProgram
from llama_index.core.response_synthesizers import Refine, TreeSummarize
from llama_index_instrumentation import get_dispatcher

import constrain
from constrain_llama_index import adapter, internals, schemas
from constrain_llama_index.program import ConstrainedProgram
from constrain_llama_index.tool_calling import ToolCallingMixin
from constrain_llama_index.views import (
    LLMMixinBase,
    create_chat_template_view,
    create_view,
    rebind_constraint,
)

_dispatcher = get_dispatcher(__name__)
_agent_errors: ContextVar[list[Exception]] = ContextVar("constrain_agents_errors")


def structured[L: LLM](
    llm: L,
    *,
    on_budget: Literal["raise", "close"] = "raise",
    on_spoiled: Literal["raise", "keep"] = "raise",
) -> L:
    """Return a view of `llm` that supports tool calls and constrains all structured output.

    Any LlamaIndex component that requests an output class from the view receives a valid instance.
    `on_budget` and `on_spoiled` have the same meaning as in `constrain.generate`.
    """
    failure_options = {"on_budget": on_budget, "on_spoiled": on_spoiled}
    constrain.check_options(sampling=failure_options)
    if not isinstance(llm, _StructuredOutputMixin):
        llm = create_chat_template_view(llm)
        # A server implements tool calling natively.
        mixins = (
            (_StructuredOutputMixin,)
            if adapter.is_instance_by_path(llm, adapter.OPENAI_CLASS_PATH)
            else (ToolCallingMixin, _StructuredOutputMixin)
        )
        return cast(L, create_view(llm, *mixins, failure_options=failure_options))
    return (
        llm
        if llm.constrain_settings["failure_options"] == failure_options
        else create_view(llm, failure_options=failure_options)
    )


def _bind_parser_constraint(llm: Any, prompt: Any, variables: dict[str, Any]) -> Any:
    """Return `llm` bound to the constraint for the output parser of `prompt`, if there is one."""
    constraint = schemas.build_parser_constraint(prompt, variables)
    if constraint is None:
        return llm
    if isinstance(prompt.output_parser, SelectionOutputParser):
        # The prompt requests only the top choices, so truncating the list is not a distortion.
        return rebind_constraint(llm, constraint, on_spoiled="keep")
    return rebind_constraint(llm, constraint)


def _call_with_output_class(method: Any, program: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `method` on a copy of `program` whose LLM is bound to the program's output class.

    An `LLMTextCompletionProgram` passes only text to its LLM, and no hook exposes the class.
    """
    llm = internals.get_llm(program)
    if not isinstance(llm, _StructuredOutputMixin):
        return method(*args, **kwargs)
    variables = {name: value for name, value in kwargs.items() if name != "llm_kwargs"}
    bound_program = internals.copy_with_llm(
        program, _bind_parser_constraint(llm, program.prompt, variables)
    )
    return method.__func__.__get__(bound_program)(*args, **kwargs)


def _reject_streaming_output_class(method: Any, synthesizer: Any, args: Any, kwargs: Any) -> Any:
    """Call `method`, or raise `InvalidOption` if `synthesizer` streams and has an `output_cls`.

    LlamaIndex would ignore the class and return unstructured text or "Empty Response".
    """
    is_structured_view = isinstance(internals.get_llm(synthesizer), _StructuredOutputMixin)
    if is_structured_view and internals.is_streaming_with_output_class(synthesizer):
        raise constrain.InvalidOption(
            "LlamaIndex cannot stream a query that has output_cls; remove streaming=True, or call "
            "stream_structured_predict on the LLM"
        )
    return method(*args, **kwargs)


async def _reraise_suppressed_error(method: Any, agent: Any, args: Any, kwargs: Any) -> Any:
    """Call `method`, and re-raise the last structured prediction error that `agent` suppressed.

    An agent with `output_cls` converts any error to a warning and returns no value.
    """
    errors: list[Exception] = []
    context_token = _agent_errors.set(errors)
    try:
        event = await method(*args, **kwargs)
    finally:
        _agent_errors.reset(context_token)
    if errors and agent.output_cls is not None:
        raise errors[-1]
    return event


for _agent_class in (BaseWorkflowAgent, AgentWorkflow):
    wrapt.wrap_function_wrapper(_agent_class, "parse_agent_output", _reraise_suppressed_error)
for _method_name in ("__call__", "acall"):
    wrapt.wrap_function_wrapper(LLMTextCompletionProgram, _method_name, _call_with_output_class)
for _synthesizer_class in (Refine, TreeSummarize):
    for _method_name in ("get_response", "get_response_from_messages"):
        wrapt.wrap_function_wrapper(
            _synthesizer_class, _method_name, _reject_streaming_output_class
        )
        wrapt.wrap_function_wrapper(
            _synthesizer_class, f"a{_method_name}", _reject_streaming_output_class
        )


class _StructuredOutputMixin(LLMMixinBase):  # type: ignore[misc]
    """A mixin that constrains `predict` and all `structured_predict` variants."""

    def predict(self, prompt: Any, **prompt_args: Any) -> Any:
        return super(
            _StructuredOutputMixin, _bind_parser_constraint(self, prompt, prompt_args)
        ).predict(prompt, **prompt_args)

    def apredict(self, prompt: Any, **prompt_args: Any) -> Any:
        return super(
            _StructuredOutputMixin, _bind_parser_constraint(self, prompt, prompt_args)
        ).apredict(prompt, **prompt_args)

    def _create_program(self, output_cls: Any, prompt: Any) -> Any:
        return ConstrainedProgram(output_cls, prompt, self)

    @_dispatcher.span
    def structured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        _emit_start_event(output_cls, prompt, prompt_args)
        output = self._create_program(output_cls, prompt)(llm_kwargs=llm_kwargs, **prompt_args)
        _dispatcher.event(events.LLMStructuredPredictEndEvent(output=output))
        return output

    @_dispatcher.span
    async def astructured_predict(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        _emit_start_event(output_cls, prompt, prompt_args)
        program = self._create_program(output_cls, prompt)
        try:
            output = await program.acall(llm_kwargs=llm_kwargs, **prompt_args)
        except Exception as error:
            _agent_errors.get([]).append(error)
            raise
        _dispatcher.event(events.LLMStructuredPredictEndEvent(output=output))
        return output

    def _structured_stream_call(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        return self._create_program(output_cls, prompt).stream_call(
            llm_kwargs=llm_kwargs, **prompt_args
        )

    def _structured_astream_call(
        self, output_cls: Any, prompt: Any, llm_kwargs: Any = None, **prompt_args: Any
    ) -> Any:
        return self._create_program(output_cls, prompt).astream_call(
            llm_kwargs=llm_kwargs, **prompt_args
        )


def _emit_start_event(output_cls: Any, prompt: Any, arguments: dict[str, Any]) -> None:
    _dispatcher.event(
        events.LLMStructuredPredictStartEvent(
            output_cls=output_cls, template=prompt, template_args=arguments
        )
    )
