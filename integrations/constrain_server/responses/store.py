"""In-memory storage of the responses that later requests can reference by ID."""

import json
from typing import NamedTuple

import cachetools

from constrain_server.errors import ApiError
from constrain_server.replies import JsonDict

_MAX_STORED_CHARACTERS = 64 << 20
_MAX_ITEM_COUNT = 200_000
_ENTRY_OVERHEAD_CHARACTERS = 1024
"""The estimated overhead of an entry's Python objects, which also bounds the number of entries."""


class _StoredResponse(NamedTuple):
    conversation: list[JsonDict]
    response: JsonDict


def _estimate_size(entry: _StoredResponse) -> int:
    return len(json.dumps(entry)) + _ENTRY_OVERHEAD_CHARACTERS


def _format_not_found_message(object_type: str, object_id: str) -> str:
    return (
        f"there is no {object_type} {object_id!r:.80}. The server retains only the most "
        "recent responses, until it shuts down, and none created with store=false"
    )


class ResponseStore:
    """A size-bounded LRU cache of responses and their conversations."""

    def __init__(self) -> None:
        self._entries = cachetools.LRUCache[str, _StoredResponse](
            _MAX_STORED_CHARACTERS, _estimate_size
        )
        self._response_id_by_item_id = cachetools.LRUCache[str, str](_MAX_ITEM_COUNT)

    def add_response(self, response: JsonDict, conversation: list[JsonDict]) -> None:
        """Store `response` and `conversation`, unless they exceed the size of the entire cache."""
        entry = _StoredResponse(conversation, response)
        if _estimate_size(entry) <= self._entries.maxsize:
            self._entries[response["id"]] = entry
            self._response_id_by_item_id.update(
                {item["id"]: response["id"] for item in response["output"]}
            )

    def get_conversation(self, response_id: str | None) -> list[JsonDict]:
        if response_id is None:
            return []
        if response_id not in self._entries:
            message = (
                f"{_format_not_found_message('response', response_id)}. "
                "Send the full conversation in input"
            )
            raise ApiError(400, "previous_response_not_found", message, "previous_response_id")
        return self._entries[response_id].conversation

    def get_response(self, response_id: str) -> JsonDict:
        if response_id not in self._entries:
            raise ApiError(
                404, "response_not_found", _format_not_found_message("response", response_id)
            )
        return self._entries[response_id].response

    def delete_response(self, response_id: str) -> None:
        self.get_response(response_id)
        del self._entries[response_id]

    def get_item(self, item_id: str) -> JsonDict:
        entry = self._entries.get(self._response_id_by_item_id.get(item_id, ""))
        if entry is None:
            raise ApiError(
                400, "item_not_found", _format_not_found_message("item", item_id), "input"
            )
        items: list[JsonDict] = entry.response["output"]
        return next(item for item in items if item["id"] == item_id)
