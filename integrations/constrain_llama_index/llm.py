"""`ConstrainedLLM`, a LlamaIndex LLM that calls `constrain.generate`."""

import contextlib
import functools
from typing import Any

import pydantic
from llama_index.core.base.llms.types import CompletionResponse, CompletionResponseGen, LLMMetadata
from llama_index.core.constants import DEFAULT_CONTEXT_WINDOW, DEFAULT_NUM_OUTPUTS
from llama_index.core.llms import LLM, ChatMessage, CustomLLM
from llama_index.core.llms.callbacks import llm_completion_callback

import constrain
from constrain_llama_index import adapter, async_methods
from constrain_llama_index.messages import convert_messages


def render_chat_template(llm: constrain.LLM, messages: list[ChatMessage]) -> str:
    """Return the prompt that the chat template of `llm` renders for `messages`.

    The current activation's template options apply, as they do in the backend's native chat calls.
    """
    activation = adapter.get_current_activation(llm)
    activation_options = activation.options if activation else {}
    template_options = {
        name: activation_options.get(name) for name in ("thinking", "chat_template_kwargs")
    }
    return constrain.chat_prompt(llm, convert_messages(messages), **template_options)


class ConstrainedLLM(CustomLLM):
    """A LlamaIndex LLM that wraps an already loaded model or a `FakeModel`.

    Prompts use the model's chat template. `constrain.activate` on either the wrapper or the wrapped
    model constrains the wrapper's calls.

    Args:
        llm: A `Llama`, a transformers pipeline or a `FakeModel`.
        context_window: The maximum number of tokens that LlamaIndex allots to a prompt and its
            response.
        generate_kwargs: Options of `constrain.generate`.
    """

    context_window: int = DEFAULT_CONTEXT_WINDOW
    generate_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)
    _model: Any = pydantic.PrivateAttr()

    def __init__(self, llm: constrain.LLM, **fields: Any) -> None:
        for name in fields.keys() - type(self).model_fields.keys():
            raise constrain.InvalidOption(
                f"unknown option {name!r}; pass generation options in generate_kwargs"
            )
        super().__init__(
            **{"messages_to_prompt": functools.partial(render_chat_template, llm), **fields}
        )
        constrain.check_options(sampling=self.generate_kwargs)
        self._model = llm

    @classmethod
    def class_name(cls) -> str:
        return "ConstrainedLLM"

    @property
    def metadata(self) -> LLMMetadata:
        return LLMMetadata(
            context_window=self.context_window,
            num_output=self.generate_kwargs.get("max_tokens") or DEFAULT_NUM_OUTPUTS,
            is_chat_model=True,
            model_name="constrain",
        )

    def _build_request(self, prompt: str, formatted: bool) -> tuple[Any, Any, Any, list[Any]]:
        """Return the constraint, prompt and options of a call, and the list for its result."""
        activation = adapter.get_current_activation(self._model)
        prompt_or_messages = prompt if formatted else [{"role": "user", "content": prompt}]
        if activation is None:
            return None, prompt_or_messages, self.generate_kwargs, []
        options = self.generate_kwargs | activation.options
        if formatted:
            # The prompt is already rendered. These options would apply the chat template again.
            options.pop("thinking", None)
            options.pop("chat_template_kwargs", None)
        return activation.constraint, prompt_or_messages, options, activation.results

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        constraint, prompt_or_messages, options, results = self._build_request(prompt, formatted)
        generation = constrain.generate(
            self._model, constraint, prompt_or_messages, **options | kwargs
        )
        results.append(generation)
        return CompletionResponse(text=generation.text, raw=generation.to_dict())

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponseGen:
        constraint, prompt_or_messages, options, results = self._build_request(prompt, formatted)
        chunks = constrain.stream(self._model, constraint, prompt_or_messages, **options | kwargs)

        def iterate_responses() -> CompletionResponseGen:
            text = ""
            with contextlib.closing(chunks):
                for chunk in chunks:
                    text += chunk.text
                    if chunk.generation is not None:
                        results.append(chunk.generation)
                    yield CompletionResponse(text=text, delta=chunk.text)

        return iterate_responses()


for _name, _method in async_methods.ASYNC_METHODS.items():
    setattr(ConstrainedLLM, _name, _method)


def _wrap_openai_client(client: Any) -> Any:
    """Return an `OpenAILike` for the only model on the server of the OpenAI `client`."""
    try:
        from llama_index.llms.openai_like import OpenAILike
    except ModuleNotFoundError as error:
        raise constrain.MissingExtra(error.name, "llama-index-openai") from error

    model_names = [model.id for model in client.models.list()]
    if len(model_names) != 1:
        raise constrain.InvalidOption(
            f"the server lists {len(model_names)} models instead of one; pass OpenAILike(model=...)"
        )
    return OpenAILike(
        model=model_names[0],
        api_base=str(client.base_url),
        api_key=client.api_key,
        is_chat_model=True,
        is_function_calling_model=True,
        openai_client=client,
    )


def to_llama_index_llm(llm: Any) -> Any:
    """Return `llm` as a LlamaIndex LLM, wrapping it if it is a loaded model or an OpenAI client."""
    if isinstance(llm, LLM):
        return llm
    if any(base.__module__.partition(".")[0] == "openai" for base in type(llm).__mro__):
        return _wrap_openai_client(llm)
    # `shared` raises immediately if `llm` is not a supported model.
    with constrain.shared(llm):
        return ConstrainedLLM(llm)
