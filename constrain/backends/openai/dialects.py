"""The request fields that each server implementation supports, and its silent failure modes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from constrain.decoding.options import Dialect


def _create_identity_mapping(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_STANDARD_FIELDS = _create_identity_mapping(
    "max_tokens", "stop", "seed", "temperature", "top_p", "frequency_penalty", "presence_penalty"
)
_FIELDS_WITH_LOGIT_BIAS = _STANDARD_FIELDS | _create_identity_mapping("logit_bias")
_COMMON_FIELDS = _FIELDS_WITH_LOGIT_BIAS | _create_identity_mapping(
    "top_k", "min_p", "chat_template_kwargs"
)
_LLAMA_CPP_FIELDS = _COMMON_FIELDS | _create_identity_mapping("typical_p", "repeat_penalty")
_VLLM_FIELDS = _COMMON_FIELDS | {"repeat_penalty": "repetition_penalty"}


class DialectTraits(NamedTuple):
    """The capabilities and limitations of one server implementation."""

    option_fields: Mapping[str, str]
    """Maps each supported option to its request field."""
    grammar_field_path: tuple[str, ...] = ()
    """The key path of the GBNF grammar in a request. Empty if grammars are not supported."""
    ignored_fields: tuple[str, ...] = ()
    """The OpenAI request fields that the server accepts but ignores."""
    renamed_fields: Mapping[str, str] = {}
    """Maps an OpenAI request field to the server's field with the same meaning."""
    replaced_values: Mapping[str, tuple[Any, Any]] = {}
    """Maps a field to a value that the server rejects, and to the equivalent that it accepts."""
    can_disable_reasoning: bool = False
    """`thinking=False` is valid for every model, including one that cannot reason."""
    requires_inline_tool_schemas: bool = False
    """The server discards each `$ref` in the parameters of a tool."""
    requires_root_object: bool = False
    """The root of a schema must be an object."""
    requires_strict_schemas: bool = False
    """The server rejects `strict` unless every object is closed and requires all its keys."""
    requires_basic_patterns: bool = False
    """A pattern must be anchored, and cannot contain a shorthand class such as `\\d`."""
    has_unreported_token_limit: bool = False
    """On /responses, the status is "completed" even if the token limit was reached."""
    can_truncate_prompt: bool = False
    has_logprobs: bool = False
    """Chat completions report logprobs for every model, and reasoning can be disabled."""


DIALECTS: dict[Dialect, DialectTraits] = {
    "constrain": DialectTraits(
        _LLAMA_CPP_FIELDS
        | _create_identity_mapping("on_budget", "on_spoiled", "answer_first", "cache_salt"),
        can_disable_reasoning=True,
    ),
    "llama.cpp": DialectTraits(
        _LLAMA_CPP_FIELDS,
        ("grammar",),
        can_disable_reasoning=True,
        requires_basic_patterns=True,
        has_unreported_token_limit=True,
        has_logprobs=True,
    ),
    "vllm": DialectTraits(
        _VLLM_FIELDS | _create_identity_mapping("cache_salt"),
        ("structured_outputs", "grammar"),
        can_disable_reasoning=True,
        has_logprobs=True,
    ),
    "sglang": DialectTraits(
        _VLLM_FIELDS,
        ("ebnf",),
        replaced_values={"top_k": (0, -1)},
        can_disable_reasoning=True,
        has_logprobs=True,
    ),
    "ollama": DialectTraits(
        _STANDARD_FIELDS,
        ignored_fields=("logit_bias", "previous_response_id"),
        renamed_fields={"max_completion_tokens": "max_tokens"},
        can_disable_reasoning=True,
        requires_inline_tool_schemas=True,
        requires_basic_patterns=True,
        has_unreported_token_limit=True,
        can_truncate_prompt=True,
    ),
    "lmstudio": DialectTraits(
        _FIELDS_WITH_LOGIT_BIAS | _create_identity_mapping("top_k", "repeat_penalty"),
        requires_basic_patterns=True,
    ),
    "openai": DialectTraits(
        _FIELDS_WITH_LOGIT_BIAS | {"max_tokens": "max_completion_tokens"},
        requires_root_object=True,
        requires_strict_schemas=True,
    ),
    "other": DialectTraits(
        _FIELDS_WITH_LOGIT_BIAS,
        requires_strict_schemas=True,
        requires_basic_patterns=True,
        has_unreported_token_limit=True,
    ),
}

DIALECT_BY_OWNER: dict[str, Dialect] = {
    "constrain": "constrain",
    "llamacpp": "llama.cpp",
    "vllm": "vllm",
    "sglang": "sglang",
    "library": "ollama",
    "organization_owner": "lmstudio",
    **dict.fromkeys(("system", "openai", "openai-internal", "openai-dev"), "openai"),
}
"""Maps the `owned_by` value of a model in /v1/models to the server's dialect."""
