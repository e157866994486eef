"""The completion and chat completion methods of `Llama`, implemented for `FakeModel`."""

from collections.abc import Iterator
from typing import Any

from constrain.activation.context import find_constraining_activation
from constrain.api.generation import generate, stream
from constrain.backends.protocols import Adapted
from constrain.chat.messages import Messages
from constrain.constraints.conversion import as_constraint
from constrain.constraints.tools import tools as create_tools_constraint
from constrain.results import Chunk, FinishReason, Generation

type Json = dict[str, Any]


class LlamaCompletionMixin(Adapted):
    """The completion methods of `Llama`. Keyword arguments that control sampling are ignored."""

    def __call__(self, prompt: str, **kwargs: Any) -> Any:
        return self.create_completion(prompt, **kwargs)

    def create_completion(self, prompt: str, **kwargs: Any) -> Any:
        """Complete `prompt` like a `Llama`. Outside an activation, `max_tokens` defaults to 16."""
        if find_constraining_activation(self) is None:
            kwargs.setdefault("max_tokens", 16)
        output = self._generate_output(prompt, kwargs)
        if isinstance(output, Generation):
            return _create_response("text_completion", {"text": output.text}, output)
        return (
            _create_response("text_completion", {"text": chunk.text}, chunk.generation)
            for chunk in output
        )

    def create_chat_completion(self, messages: Messages, **kwargs: Any) -> Any:
        """Return a chat completion for `messages` in the format of a `Llama`."""
        output = self._generate_output(messages, kwargs)
        if isinstance(output, Generation):
            return _create_response("chat.completion", {"message": output.message}, output)
        return (
            _create_response("chat.completion.chunk", _create_delta(chunk), chunk.generation)
            for chunk in output
        )

    def _generate_output(self, prompt: Any, kwargs: Json) -> Generation | Iterator[Chunk]:
        """Generate or stream under the active constraint, or else the one in `kwargs`."""
        activation = find_constraining_activation(self)
        constraint = activation.constraint if activation else _parse_request_constraint(kwargs)
        options: Any = dict(activation.options) if activation else {}
        if (kwargs.get("max_tokens") or 0) > 0:
            options["max_tokens"] = kwargs["max_tokens"]
        if constraint is None:
            options["stop"] = kwargs.get("stop")
        results = activation.results if activation else []
        if kwargs.get("stream"):
            return _record_results(stream(self, constraint, prompt, **options), results)
        generation = generate(self, constraint, prompt, **options)
        results.append(generation)
        return generation


def _parse_request_constraint(kwargs: Json) -> Any:
    """Return the constraint that `response_format` and `tools` in `kwargs` specify, or None."""
    schema = (kwargs.get("response_format") or {}).get("schema")
    answer_constraint = None if schema is None else as_constraint(schema)
    return (
        create_tools_constraint(kwargs["tools"], answer=answer_constraint)
        if kwargs.get("tools")
        else answer_constraint
    )


def _record_results(chunks: Iterator[Chunk], results: list[Generation]) -> Iterator[Chunk]:
    """Yield `chunks`, and append the final generation to `results`."""
    for chunk in chunks:
        if chunk.generation is not None:
            results.append(chunk.generation)
        yield chunk


def _create_delta(chunk: Chunk) -> Json:
    delta: Json = {"content": chunk.text}
    if chunk.generation is not None and chunk.generation.tool_calls:
        calls = enumerate(chunk.generation.message["tool_calls"])
        delta["tool_calls"] = [call | {"index": index} for index, call in calls]
    return {"delta": delta}


def _create_response(object_type: str, content: Json, generation: Generation | None) -> Json:
    """Return a response dict. `finish_reason` and `usage` are set only if `generation` is."""
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": None}
    response: Json = {
        "id": "fake",
        "object": object_type,
        "created": 0,
        "model": "fake",
        "choices": [choice],
    }
    if generation is None:
        return response
    is_truncated = generation.finish_reason in (FinishReason.MAX_TOKENS, FinishReason.TOKEN_LIMIT)
    normal_finish_reason = "tool_calls" if generation.tool_calls else "stop"
    choice["finish_reason"] = "length" if is_truncated else normal_finish_reason
    prompt_token_count = generation.input_token_count
    completion_token_count = generation.generated_token_count
    usage = {
        "prompt_tokens": prompt_token_count,
        "completion_tokens": completion_token_count,
        "total_tokens": prompt_token_count + completion_token_count,
    }
    return response | {"usage": usage}
