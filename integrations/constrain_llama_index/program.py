"""A LlamaIndex program whose output is constrained to its `output_cls`."""

import functools
import json
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from llama_index.core.llms import LLM, TextBlock
from llama_index.core.program.utils import create_flexible_model
from llama_index.core.prompts import BasePromptTemplate, PromptTemplate
from llama_index.core.response_synthesizers.refine import StructuredRefineResponse
from llama_index.core.types import BasePydanticProgram
from pydantic import BaseModel

import constrain
from constrain_llama_index import internals, schemas
from constrain_llama_index.views import create_chat_template_view, rebind_constraint

_get_partial_model_class = functools.lru_cache(64)(create_flexible_model)


class ConstrainedProgram[Model: BaseModel](BasePydanticProgram[Model]):
    """A LlamaIndex program that generates a valid instance of `output_cls`.

    Call the program with the variables of `prompt` as keyword arguments. The JSON Schema of
    `output_cls` is appended to the prompt.
    """

    def __init__(self, output_cls: type[Model], prompt: BasePromptTemplate | str, llm: LLM) -> None:
        self._output_cls = output_cls
        # Raise immediately if the class has no JSON Schema.
        constrain.json_schema(output_cls)
        self.prompt = PromptTemplate(prompt) if isinstance(prompt, str) else prompt
        self._llm = create_chat_template_view(llm)

    @property
    def output_cls(self) -> type[Model]:
        return self._output_cls

    def _call_llm(
        self, method_prefix: str, llm_kwargs: dict[str, Any] | None, variables: dict[str, Any]
    ) -> tuple[_ProgramOutputParser[Model], Any]:
        """Call the LLM's `chat` or `complete` method, and return an output parser and the result.

        `method_prefix` selects the variant of the method: "", "a", "stream_" or "astream_".
        """
        constraint = schemas.build_class_constraint(self._output_cls, self.prompt, variables)
        parser = _ProgramOutputParser(self._output_cls, constraint)
        llm = rebind_constraint(self._llm, constraint)
        options = llm_kwargs or {}
        schema_json = json.dumps(constraint.schema, ensure_ascii=False)
        schema_instruction = f"\n\nAnswer with JSON that follows this schema:\n{schema_json}"
        if not llm.metadata.is_chat_model:
            prompt_text = self.prompt.format(llm=llm, **variables) + schema_instruction
            return parser, getattr(llm, f"{method_prefix}complete")(prompt_text, **options)
        *previous_messages, last_message = internals.prepend_system_prompt(
            llm, self.prompt.format_messages(llm=llm, **variables)
        )
        non_text_blocks = [
            block for block in last_message.blocks if not isinstance(block, TextBlock)
        ]
        text_block = TextBlock(text=(last_message.content or "") + schema_instruction)
        messages = [
            *previous_messages,
            last_message.model_copy(update={"blocks": [*non_text_blocks, text_block]}),
        ]
        return parser, getattr(llm, f"{method_prefix}chat")(messages, **options)

    def __call__(
        self, *args: Any, llm_kwargs: dict[str, Any] | None = None, **variables: Any
    ) -> Model:
        parser, response = self._call_llm("", llm_kwargs, _validate_variables(args, variables))
        return parser.parse_complete(response)

    async def acall(
        self, *args: Any, llm_kwargs: dict[str, Any] | None = None, **variables: Any
    ) -> Model:
        parser, response = self._call_llm("a", llm_kwargs, _validate_variables(args, variables))
        return parser.parse_complete(await response)

    def stream_call(
        self, *args: Any, llm_kwargs: dict[str, Any] | None = None, **variables: Any
    ) -> Generator[Any]:
        """Yield partial objects whose missing fields are None, then an `output_cls` instance."""
        parser, responses = self._call_llm(
            "stream_", llm_kwargs, _validate_variables(args, variables)
        )
        for response in responses:
            yield parser.parse_partial(response)
        yield parser.parse_complete(response)

    async def astream_call(
        self, *args: Any, llm_kwargs: dict[str, Any] | None = None, **variables: Any
    ) -> AsyncGenerator[Any]:
        parser, pending_stream = self._call_llm(
            "astream_", llm_kwargs, _validate_variables(args, variables)
        )
        responses = await pending_stream

        async def iterate_outputs() -> AsyncGenerator[Any]:
            async for response in responses:
                yield parser.parse_partial(response)
            yield parser.parse_complete(response)

        return iterate_outputs()


class _ProgramOutputParser[Model: BaseModel]:
    def __init__(self, output_cls: type[Model], constraint: constrain.Constraint[Model]) -> None:
        self._output_cls = output_cls
        self._constraint = constraint

    def parse_complete(self, response: Any) -> Model:
        return self._constraint.parse(_get_response_text(response))

    def parse_partial(self, response: Any) -> Any:
        fields = self._constraint.parse_partial(_get_response_text(response))
        return _get_partial_model_class(self._output_cls)(
            **(fields if isinstance(fields, dict) else {})
        )


def _validate_variables(args: tuple[Any, ...], variables: dict[str, Any]) -> dict[str, Any]:
    """Return `variables`, or raise `InvalidOption` if there are positional `args`."""
    if args:
        raise constrain.InvalidOption(
            f"got {len(args)} positional arguments; pass prompt variables as keyword arguments"
        )
    return variables


def _get_response_text(response: Any) -> str:
    return str((response.message.content or "") if hasattr(response, "message") else response.text)


def refine_program_factory(llm: LLM) -> Callable[[BasePromptTemplate], BasePydanticProgram[Any]]:
    """Return the `program_factory` for a synthesizer with `structured_answer_filtering=True`."""
    return functools.partial(
        ConstrainedProgram, StructuredRefineResponse, llm=create_chat_template_view(llm)
    )
