"""The private names of the `openai` package and its HTTP client that this backend depends on."""

from typing import Any

from openai.lib._pydantic import _ensure_strict_json_schema

PROCESS_RESPONSE = "_process_response"
"""The client method that receives each successful HTTP response, unparsed, as `response`."""


def replace_content(response: Any, content: bytes) -> None:
    """Replace the body of an HTTP `response` that has already been read."""
    response._content = content


def has_same_connection(client: Any, other_client: Any) -> bool:
    """Return True if both clients share an HTTP client and base URL, as after `with_options`."""
    return client._client is other_client._client and client.base_url == other_client.base_url


def get_client(resource: Any) -> Any:
    return resource._client


def convert_to_strict_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Apply the SDK's conversion for strict mode, in place. Its public form takes only a class."""
    return _ensure_strict_json_schema(schema, path=(), root=schema)
