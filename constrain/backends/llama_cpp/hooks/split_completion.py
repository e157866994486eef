"""Completions that return reasoning and tool calls in separate fields instead of in the text."""

from collections.abc import Generator
from typing import Any

from llama_cpp import Llama

from constrain.backends.llama_cpp.hooks.completion import (
    ConstrainedCompletion,
    LlamaCompletionRequest,
)
from constrain.chat.prompts import EncodedPrompt
from constrain.constraints.reply import ReplySpec
from constrain.engine.generation_task import GenerationTask
from constrain.engine.streaming import OutputStreamer
from constrain.results import Chunk, FinishReason, Generation, ToolCallDelta

_PROMPT_SUFFIX_LENGTH = 200
"""The number of trailing characters of a prompt that determine its reply format."""
EXTRA_CHOICE_KEYS = ("reasoning_content", "tool_calls")
"""The keys that this module adds to a choice of llama-cpp-python."""


def create_constrained_completion(
    llm: Llama, request: LlamaCompletionRequest
) -> ConstrainedCompletion:
    """Return the completion for `request`: a `SplitCompletion` if the reply contains markup."""
    prompt = request.arguments["prompt"]
    if not isinstance(prompt, EncodedPrompt):
        if isinstance(prompt, str):
            prompt = request.host.tokenize(prompt[-_PROMPT_SUFFIX_LENGTH:], first=False)
        prompt = request.activation.create_prompt_encoder(request.host).wrap_tokens(prompt)
    assert request.activation.constraint is not None
    reply = ReplySpec.from_constraint(request.activation.constraint, prompt.reply_format)
    return (SplitCompletion if reply.should_strip_markup else ConstrainedCompletion)(
        llm, request, reply
    )


class SplitCompletion(ConstrainedCompletion):
    """A completion that splits its output into text, reasoning and tool calls."""

    def iterate_responses(self) -> Generator[Any]:
        # llama-cpp-python would also match stop strings in the reasoning and the tool calls.
        self._engine_stop_strings = tuple(filter(None, self._stop_strings))
        arguments = self._arguments | {"logits_processor": None, "logit_bias": None, "stop": None}
        if arguments["stream"]:
            yield from self._iterate_chunks(arguments)
            return
        (response,) = self.iterate_backend_responses(arguments)
        result = self._wait_for_result()
        (choice,) = response["choices"]
        echoed_prompt = arguments["prompt"] if arguments["echo"] else ""
        extra_fields = {
            "reasoning_content": result.reasoning,
            "tool_calls": result.message.get("tool_calls"),
        }
        choice |= {key: value for key, value in extra_fields.items() if value}
        choice["text"] = (echoed_prompt if isinstance(echoed_prompt, str) else "") + result.text
        choice["text"] += arguments["suffix"] or ""
        choice["finish_reason"] = _format_finish_reason(result)
        yield self._add_resolution_usage(response)

    def _iterate_chunks(self, arguments: dict[str, Any]) -> Generator[Any]:
        streamer: OutputStreamer | None = None
        for response in self.iterate_backend_responses(arguments):
            streamer = streamer or OutputStreamer(self._output.task, self._output.call_ids)
            (choice,) = response["choices"]
            if choice["finish_reason"] is None:
                # Another thread may have finished the output, which is not yet validated.
                chunk = None if self._output.task.is_done else streamer.read_chunk()
                if chunk is not None or choice["logprobs"]:
                    yield _replace_choice_fields(response, _format_delta(chunk))
                continue
            result = self._wait_for_result()
            final_delta = _format_delta(streamer.read_final_chunk(result))
            if any(final_delta.values()):
                yield _replace_choice_fields(response, final_delta | {"finish_reason": None})
            yield _replace_choice_fields(
                response, {"text": "", "finish_reason": _format_finish_reason(result)}
            )

    def _wait_for_result(self) -> Generation:
        task = self._output.task
        self._driver.wait_until(lambda: task.is_done)
        output_tokens = self.emitted_tokens[task.prompt_token_count :]
        if (
            len(output_tokens) < len(task.cursor.tokens)
            or task.finish_reason is FinishReason.CANCELLED
        ):
            return self._record_truncated_result(task, output_tokens)
        return self._record_result(task.finish_reason)

    def _record_truncated_result(
        self, task: GenerationTask, output_tokens: list[int]
    ) -> Generation:
        """Record the result of a `task` that a stopping criterion ended after `output_tokens`."""
        task.cursor.trim(len(self.detokenize(output_tokens)))
        del task.cursor.tokens[len(output_tokens) :]
        task.publish_progress()
        return self._record_result(FinishReason.STOP_SEQUENCE)


def _format_finish_reason(result: Generation) -> str:
    if result.finish_reason in (FinishReason.MAX_TOKENS, FinishReason.TOKEN_LIMIT):
        return "length"
    return "tool_calls" if result.tool_calls else "stop"


def _replace_choice_fields(response: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    return response | {"choices": [response["choices"][0] | fields]}


def _format_delta(chunk: Chunk | None) -> dict[str, Any]:
    if chunk is None:
        return {"text": ""}
    delta: dict[str, Any] = {"text": chunk.text}
    if chunk.reasoning:
        delta["reasoning_content"] = chunk.reasoning
    if chunk.tool_calls:
        delta["tool_calls"] = [_format_tool_call_delta(call) for call in chunk.tool_calls]
    return delta


def _format_tool_call_delta(delta: ToolCallDelta) -> dict[str, Any]:
    if delta.name is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}
