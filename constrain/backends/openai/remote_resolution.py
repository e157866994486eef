"""Runs the requests of answer resolution on a server."""

import math
from collections.abc import Generator, Sequence
from typing import Any

from constrain.backends.openai import protocol
from constrain.backends.openai.constraint_serialization import Route, create_json_fields
from constrain.backends.openai.dialects import DIALECTS
from constrain.backends.openai.reasoning import ReasoningSplitter
from constrain.backends.openai.response_parser import ChoiceAccumulator
from constrain.backends.openai.schemas import Json
from constrain.chat import reasoning
from constrain.chat.messages import append_instruction, create_message
from constrain.constraints.base import Constraint
from constrain.constraints.reply import ReplySpec
from constrain.decoding.options import Dialect
from constrain.errors import BackEndFailed
from constrain.faithfulness.answer_formats import is_container
from constrain.faithfulness.resolution import (
    Resolution,
    ResolutionRequest,
    ResolutionResponse,
    ResolutionStep,
    resolve_answer,
)
from constrain.faithfulness.token_probability import CANDIDATE_COUNT, get_token_probability
from constrain.matchers.segments.formats import ReplyFormat
from constrain.results import FinishReason

BUDGET_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
PROMPT_FIELDS = {"chat": "messages", "completions": "prompt", "responses": "input"}

_OUTPUT_FIELDS = ("stream", "stream_options", "n", "logprobs", "top_logprobs", "echo")
"""The fields that apply only to the final request, which generates the output."""
_ANY_SCALAR_SCHEMA = {"anyOf": [{"type": name} for name in ("string", "number", "boolean", "null")]}
"""A schema whose mask cannot distort a value."""


class RemoteResolution:
    """The state of answer resolution for one remote output.

    `body` is the caller's request body, without a constraint.
    """

    def __init__(self, body: Json, constraint: Constraint, dialect: Dialect, route: Route) -> None:
        self._body = body
        self._constraint = constraint
        self._dialect = dialect
        self._route = route
        self._has_logprobs = DIALECTS[dialect].has_logprobs and route == "chat"
        self._free_answer = ""
        self.usage = protocol.Usage()
        """The total token usage of the completed requests."""

    def run_steps(self, allow_direct_answer: bool) -> Generator[Json, Any, Resolution]:
        """Yield the body of each request, and receive the server's response."""
        reply = ReplySpec.from_constraint(self._constraint, ReplyFormat())
        steps = resolve_answer(reply, allow_direct_answer=allow_direct_answer)
        response = None
        while True:
            try:
                request = steps.send(response)
            except StopIteration as stop:
                resolution: Resolution = stop.value
                return resolution
            response = None
            if self._can_run(request):
                body = self._create_body(request)
                response = self._parse_response((yield body), request, body)

    def _can_run(self, request: ResolutionRequest) -> bool:
        # A server cannot abort an answer at its first disallowed token.
        if request.step is ResolutionStep.UNCHANGED_PROMPT:
            return False
        return self._has_logprobs or not request.min_probability

    def create_output_body(self, resolution: Resolution) -> Json:
        """Return the body for an output that the model generates under the server's mask."""
        if resolution.request.step is ResolutionStep.RESTATEMENT:
            return self._add_instruction(self._body, resolution.request)
        return self._body

    def _add_instruction(self, body: Json, request: ResolutionRequest) -> Json:
        """Return `body` with the instruction of `request` added to its prompt."""
        field = PROMPT_FIELDS[self._route]
        prompt = body.get(field) or []
        is_restatement = request.step is ResolutionStep.RESTATEMENT
        if self._route == "completions":
            answer = f" {self._free_answer}" if is_restatement else ""
            return body | {field: f"{prompt}{answer}\n\n{request.instruction}\n"}
        messages = [create_message("user", prompt)] if isinstance(prompt, str) else list(prompt)
        if is_restatement:
            messages += [
                create_message("assistant", self._free_answer),
                create_message("user", request.instruction),
            ]
        elif request.is_instruction_first and _ends_with_user_text(messages):
            messages[-1] = {
                **messages[-1],
                "content": f"{request.instruction}\n\n{messages[-1]['content']}",
            }
        elif self._route == "chat":
            messages = append_instruction(messages, request.instruction)
        else:
            messages.append(create_message("user", request.instruction))
        return body | {field: messages}

    def _create_body(self, request: ResolutionRequest) -> Json:
        """Return the request body for one step of answer resolution."""
        body = {key: value for key, value in self._body.items() if key not in _OUTPUT_FIELDS}
        budget_fields = [name for name in BUDGET_FIELDS if body.get(name)]
        # On the other dialects the limit would also apply to reasoning that cannot be disabled.
        if self._route == "completions" or (self._has_logprobs and request.answer_format):
            body |= dict.fromkeys(budget_fields or ["max_tokens"], request.max_tokens)
        else:
            body |= {name: max(body[name], request.max_tokens) for name in budget_fields}
        if request.answer_format is None:
            return body
        body = self._add_instruction(body, request)
        if self._has_logprobs:
            variables = {
                **(body.get("chat_template_kwargs") or {}),
                **reasoning.create_reasoning_variables(False),
            }
            body |= {"temperature": 0, "logprobs": True, "top_logprobs": CANDIDATE_COUNT}
            body["chat_template_kwargs"] = variables
        fields = request.answer_format.fields
        if not fields or any(map(is_container, fields.values())):
            return body
        schema: Json = {
            "type": "object",
            "properties": dict.fromkeys(fields, _ANY_SCALAR_SCHEMA),
            "required": list(fields),
            "additionalProperties": False,
        }
        return body | create_json_fields(schema, self._dialect, self._route)

    def _parse_response(
        self, data: Any, request: ResolutionRequest, body: Json
    ) -> ResolutionResponse:
        """Convert the server's response `data`, and record its usage and free answer."""
        response_chunk = protocol.parse_response_chunk(data)
        usage = response_chunk.usage or protocol.Usage()
        self.usage = self.usage.add(usage)
        if not response_chunk.choices:
            raise BackEndFailed(f"the server's response contains no choices: {data!r:.200}")
        choice = ChoiceAccumulator(ReasoningSplitter())
        choice.add_delta(response_chunk.choices[0])
        text, tokens = choice.output.answer.strip(), choice.answer_tokens
        token_limit = body.get("max_output_tokens") or math.inf
        is_complete = choice.finish_reason == "stop" and usage.generated_token_count < token_limit
        if request.answer_format is not None:
            if request.answer_format.fields and choice.misplaced_answer.startswith("{"):
                text, tokens = choice.misplaced_answer, choice.tokens
            is_complete |= request.answer_format.is_closed(text)
        else:
            if self._route == "completions" and "\n\n" in text:
                # A raw completion does not stop by itself, so use its first paragraph.
                text, is_complete = text.partition("\n\n")[0], True
            self._free_answer = text
        finish_reason = FinishReason.EOS_TOKEN if is_complete else FinishReason.MAX_TOKENS
        has_probability = request.answer_format is not None and tokens
        probability = _get_value_probability(tokens) if has_probability else None
        return ResolutionResponse(text, finish_reason, probability)


def _ends_with_user_text(messages: list[Any]) -> bool:
    last_message = messages[-1] if messages else {}
    return last_message.get("role") == "user" and isinstance(last_message.get("content"), str)


def _get_value_probability(tokens: Sequence[protocol.ResponseToken]) -> float:
    """Return the probability of the tokens after the first key, which is forced locally."""
    start = next((index for index, token in enumerate(tokens) if ":" in token.token), -1) + 1
    probability = 1.0
    for token in tokens[start:]:
        candidates = {
            candidate.token: math.exp(candidate.logprob)
            for candidate in (*token.top_logprobs, token)
        }
        probability *= get_token_probability(token.token, candidates.items())
        if "}" in token.token:
            break
    return probability
