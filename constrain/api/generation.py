"""`generate`, `stream` and `generate_many`."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any, Unpack, overload

from constrain.api.batches import BatchRequest
from constrain.api.options import GenerateOptions
from constrain.api.request import LocalRequest, create_request
from constrain.backends.protocols import LLM, Tokenizer
from constrain.chat.messages import Messages
from constrain.chat.prompts import Prompt
from constrain.constraints.base import Constraint
from constrain.constraints.tools import ToolsConstraint
from constrain.decoding.options import DEFAULT_BATCH_SIZE
from constrain.errors import InvalidOption
from constrain.results import Chunk, Generation


def chat_prompt(
    llm: LLM,
    messages: Messages,
    *,
    tokenizer: Tokenizer | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    thinking: bool | None = None,
    tools: Constraint[Any] | None = None,
) -> str:
    """Render `messages` with the model's chat template, for the backend's completion API.

    Args:
        llm: The model.
        messages: The conversation history.
        tokenizer: The tokenizer, if `llm` is a transformers model and not a pipeline.
        chat_template: A Jinja template that replaces the model's chat template.
        chat_template_kwargs: Additional variables for the chat template.
        thinking: Enable or disable the model's reasoning.
        tools: A result of `constrain.tools`, whose definitions are included in the prompt.
    """
    if tools is not None and not isinstance(tools, ToolsConstraint):
        raise InvalidOption(f"tools must be a result of constrain.tools(), not {tools!r:.80}")
    options = {
        "tokenizer": tokenizer,
        "chat_template": chat_template,
        "chat_template_kwargs": chat_template_kwargs,
        "thinking": thinking,
    }
    return LocalRequest(llm, options).create_prompt_encoder(tools).render_prompt(messages)


@overload
def generate[T](
    llm: LLM,
    constraint: Constraint[T] | type[T],
    prompt: Prompt,
    **options: Unpack[GenerateOptions],
) -> Generation[T]: ...
@overload
def generate(
    llm: LLM, constraint: None, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generation[str]: ...
@overload
def generate(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generation[Any]: ...
def generate(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generation[Any]:
    """Generate one output that satisfies `constraint`.

    Concurrent calls from several threads are decoded as one batch.

    Args:
        llm: A `Llama`, a transformers pipeline or model, an `openai` client, or a wrapper of one.
        constraint: A constraint, any input of `as_constraint`, or None for unconstrained text.
        prompt: Chat messages, or a str or token ids, which are sent unchanged.
        options: See `GenerateOptions`.
    """
    output = create_request(llm, options).create_output(constraint, prompt)
    output.run()
    return output.get_result()


@overload
def stream[T](
    llm: LLM,
    constraint: Constraint[T] | type[T],
    prompt: Prompt,
    **options: Unpack[GenerateOptions],
) -> Generator[Chunk[T]]: ...
@overload
def stream(
    llm: LLM, constraint: None, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generator[Chunk[str]]: ...
@overload
def stream(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generator[Chunk[Any]]: ...
def stream(
    llm: LLM, constraint: object, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generator[Chunk[Any]]:
    """Yield one output in chunks of complete characters. The arguments are those of `generate`.

    The last chunk holds the `Generation`. Decoding starts when the first chunk is requested, and
    stops if the stream is closed.
    """
    return create_request(llm, options).create_output(constraint, prompt).iterate_chunks()


@overload
def generate_many[T](
    llm: LLM,
    constraint: Constraint[T] | type[T],
    prompts: Iterable[Prompt],
    *,
    batch_size: int = ...,
    **options: Unpack[GenerateOptions],
) -> Generator[Generation[T]]: ...
@overload
def generate_many(
    llm: LLM,
    constraint: None,
    prompts: Iterable[Prompt],
    *,
    batch_size: int = ...,
    **options: Unpack[GenerateOptions],
) -> Generator[Generation[str]]: ...
@overload
def generate_many(
    llm: LLM,
    constraint: object,
    prompts: Iterable[Prompt],
    *,
    batch_size: int = ...,
    **options: Unpack[GenerateOptions],
) -> Generator[Generation[Any]]: ...
def generate_many(
    llm: LLM,
    constraint: object,
    prompts: Iterable[Prompt],
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    **options: Unpack[GenerateOptions],
) -> Generator[Generation[Any]]:
    """Yield one `Generation` per prompt, in order. A failed generation has `error` set.

    Args:
        llm: The model, as for `generate`.
        constraint: As for `generate`, or a list or iterator with one constraint per prompt.
        prompts: Consumed lazily in the calling thread, as far as needed to keep the batch full.
        batch_size: The maximum number of outputs that are decoded concurrently.
        options: See `GenerateOptions`.
    """
    return BatchRequest(llm, constraint, prompts, batch_size, options).iterate_results(prompts)
