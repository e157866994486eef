"""Fetches and caches a server's model list, which also identifies its dialect."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import openai

from constrain.backends.openai.dialects import DIALECT_BY_OWNER
from constrain.decoding.options import Dialect
from constrain.errors import InvalidOption

Client = openai.OpenAI | openai.AsyncOpenAI


class ServerModelList(NamedTuple):
    """The `owned_by` value and the context size of each model on a server."""

    base_url: str
    owners: dict[str, str]
    context_sizes: dict[str, int | None]

    def resolve_model(self, requested_model: str | None) -> str:
        """Return `requested_model`, or else the server's only model, or raise `InvalidOption`."""
        if requested_model is None and len(self.owners) != 1:
            model_names = ", ".join(self.owners) or "no model"
            raise InvalidOption(f"the server lists {model_names:.400}; select one with model=")
        return requested_model or next(iter(self.owners))

    def detect_dialect(self, model: str | None) -> Dialect:
        """Return the dialect for the owner of `model`, or of the first model if it is unlisted.

        Some servers accept any name for their only model.
        """
        owner = self.owners.get(model or "") or next(iter(self.owners.values()), "")
        return DIALECT_BY_OWNER.get(owner, "other")


_MODEL_LIST_UNAVAILABLE_ERRORS = (openai.NotFoundError, openai.PermissionDeniedError)
EMPTY_MODEL_LIST = ServerModelList("", {}, {})
_model_list_cache = WeakKeyDictionary[Client, ServerModelList]()


def fetch_model_list(client: openai.OpenAI) -> ServerModelList:
    """Return the server's cached or fetched model list, which is empty if it is unavailable."""
    try:
        return _get_cached_model_list(client) or _cache_model_list(
            client, client.models.list().data
        )
    except _MODEL_LIST_UNAVAILABLE_ERRORS:
        return _cache_model_list(client, ())


async def fetch_model_list_async(client: openai.AsyncOpenAI) -> ServerModelList:
    try:
        return _get_cached_model_list(client) or _cache_model_list(
            client, (await client.models.list()).data
        )
    except _MODEL_LIST_UNAVAILABLE_ERRORS:
        return _cache_model_list(client, ())


def _get_cached_model_list(client: Client) -> ServerModelList | None:
    model_list = _model_list_cache.get(client)
    return model_list if model_list and model_list.base_url == str(client.base_url) else None


def _get_context_size(model_info: Any) -> int | None:
    context_size: int | None = model_info.get("max_model_len") or (
        model_info.get("meta") or {}
    ).get("n_ctx")
    return context_size


def _cache_model_list(
    client: Client, models: Iterable[openai.types.Model] | None
) -> ServerModelList:
    """Convert `models` to a `ServerModelList`, and cache it for `client` unless it is empty."""
    info_by_name = {model.id: model.to_dict(warnings=False) for model in models or ()}
    owners = {name: str(model_info.get("owned_by")) for name, model_info in info_by_name.items()}
    context_sizes = {
        name: _get_context_size(model_info) for name, model_info in info_by_name.items()
    }
    model_list = ServerModelList(str(client.base_url), owners, context_sizes)
    if model_list.owners:
        _model_list_cache[client] = model_list
    return model_list
