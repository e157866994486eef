"""A mock OpenAI-compatible server that returns a fixed response to every request."""

import json
import math

import httpx2
import openai

REASONING_MODEL = "gpt-5-mini"
"""On OpenAI, this model rejects `temperature`, `top_p`, `logprobs` and `max_tokens`."""
_CHARACTERS_PER_TOKEN = 3
_OPENAI_UNKNOWN_FIELDS = (
    *("top_k", "min_p", "chat_template_kwargs", "grammar", "structured_outputs", "ebnf"),
)
_NON_STRICT_KEYWORDS = {"allOf", "not", "if", "dependentRequired", "dependentSchemas"}


def create_error_response(status_code, message, **fields):
    """Return an error in OpenAI's format, which asks for any retry to be immediate."""
    error = {"message": message, **fields}
    return httpx2.Response(status_code, json={"error": error}, headers={"retry-after": "0"})


def create_completion_response(content, finish_reason="stop", tokens=None, **message):
    """Return a chat completion. Each of `tokens` maps texts to probabilities, the sampled first."""
    entries = []
    for probabilities in tokens or ():
        candidates = [
            {"token": text, "logprob": math.log(probability)}
            for text, probability in probabilities.items()
        ]
        entries.append(candidates[0] | {"top_logprobs": candidates})
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return httpx2.Response(200, json={"choices": [choice | {"logprobs": {"content": entries}}]})


def _iterate_strict_violations(schema, is_root=True):
    if "$ref" in schema and len(schema) > 1:
        yield "$ref cannot have keywords"
    if is_root and schema.get("type") != "object":
        yield "the root must be an object"
    if schema.get("type") == "object" and (
        schema.get("additionalProperties") is not False
        or schema.get("properties", {}).keys() != set(schema.get("required", ()))
    ):
        yield "an object must be closed, and must require every property"
    yield from (f"{name} is not permitted" for name in schema.keys() & _NON_STRICT_KEYWORDS)
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in filter(None, [*children, *schema.get("anyOf", ()), schema.get("items")]):
        yield from _iterate_strict_violations(child, is_root=False)


def _iterate_openai_errors(body, _):
    for name in body.keys() & _OPENAI_UNKNOWN_FIELDS:
        yield create_error_response(400, f"Unrecognized request argument supplied: {name}")
    definitions = [tool.get("function", tool) for tool in body.get("tools", ())]
    for definition in [*definitions, body.get("response_format", {}).get("json_schema", {})]:
        if definition.get("strict"):
            for reason in _iterate_strict_violations(
                definition.get("schema") or definition["parameters"]
            ):
                yield create_error_response(400, f"Invalid schema: {reason}")
    if body["model"] == REASONING_MODEL:
        for name in ("temperature", "top_p", "max_tokens"):
            if body.get(name, 1) != 1:
                message = f"Unsupported value: '{name}' does not support {body[name]}."
                yield create_error_response(400, message, param=name)
        if body.get("logprobs"):
            yield create_error_response(
                403, "You are not allowed to request logprobs from this model"
            )


def _iterate_context_errors(body, context_size):
    token_count = len(json.dumps(body.get("messages"))) // _CHARACTERS_PER_TOKEN
    if context_size and token_count + body.get("max_tokens", 0) > context_size:
        message = "Requested token count exceeds the model's maximum context length"
        yield create_error_response(400, f"{message} of {context_size} tokens.")


def _iterate_sglang_errors(body, context_size):
    if body.get("top_k") == 0:
        yield create_error_response(400, "top_k must be -1 (disable) or at least 1, got 0.")
    yield from _iterate_context_errors(body, context_size)


def _iterate_ollama_errors(body, _):
    if body.get("reasoning_effort", "none") != "none" and body["model"] != REASONING_MODEL:
        yield create_error_response(400, f'"{body["model"]}" does not support thinking')


_VALIDATORS_BY_OWNER = {
    "system": _iterate_openai_errors,
    "sglang": _iterate_sglang_errors,
    "vllm": _iterate_context_errors,
    "library": _iterate_ollama_errors,
}


class MockOpenAIServer:
    """An in-process mock server, whose `client` never opens a socket.

    `owned_by` is reported for each model in /models, and selects the requests that are rejected as
    on the real server. If `request_hook` returns a response for the body of any other request, that
    response replaces the default one.
    """

    def __init__(self, owned_by, content="", models=("one",), finish_reason="stop", **message):
        self.owned_by = owned_by
        self.models = models
        self.message = {"role": "assistant", "content": content, **message}
        self.finish_reason = finish_reason
        self.context_size = None
        self.request_bodies = []
        self.request_hook = lambda body: None
        transport = httpx2.MockTransport(self._handle_request)
        self.client = openai.OpenAI(
            base_url="http://127.0.0.1/v1",
            api_key="none",
            max_retries=0,
            http_client=httpx2.Client(transport=transport),
        )

    def create_async_client(self):
        http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(self._handle_request))
        return openai.AsyncOpenAI(
            base_url=self.client.base_url, api_key="none", max_retries=0, http_client=http_client
        )

    def _handle_request(self, request):
        if request.url.path == "/v1/models":
            model_entries = [
                {"id": name, "owned_by": self.owned_by, "max_model_len": self.context_size}
                for name in self.models
            ]
            return httpx2.Response(200 if model_entries else 404, json={"data": model_entries})
        body = json.loads(request.content)
        self.request_bodies.append(body)
        if iter_errors := _VALIDATORS_BY_OWNER.get(self.owned_by):
            for error_response in iter_errors(body, self.context_size):
                return error_response
        if hook_response := self.request_hook(body):
            return hook_response
        finish_fields = {"index": 0, "finish_reason": self.finish_reason}
        if not body.get("stream"):
            return httpx2.Response(
                200, json={"choices": [{"message": self.message, **finish_fields}]}
            )
        deltas = [self.message | {"content": None}]
        deltas += [{"content": char} for char in self.message["content"]]
        choices = [
            *({"index": 0, "delta": delta} for delta in deltas),
            {"delta": {}, **finish_fields},
        ]
        events = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
        data = "".join(f"data: {event}\r\n\r\n" for event in events).encode()
        # Send 7-byte chunks, so that chunk boundaries fall inside events.
        return httpx2.Response(
            200, content=(data[offset : offset + 7] for offset in range(0, len(data), 7))
        )
