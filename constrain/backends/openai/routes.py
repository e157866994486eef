"""The routes of the `openai` client that an activation constrains, and those that it rejects."""

import importlib
import re
from collections.abc import Iterator
from typing import Any

from constrain.backends.openai.constraint_serialization import Route
from constrain.errors import UnsupportedModel

_CONSTRAINED_ROUTES: dict[str, Route] = {
    "chat/completions": "chat",
    "completions": "completions",
    "responses": "responses",
}
_UNCONSTRAINED_ROUTES = {
    "batches": "batches.create",
    "decisions": "decisions.create",
    "evals/[^/]+/runs": "evals.runs.create",
    "threads/runs": "beta.threads.create_and_run",
    "threads/[^/]+/runs": "beta.threads.runs.create",
    "threads/[^/]+/runs/[^/]+/submit_tool_outputs": "beta.threads.runs.submit_tool_outputs",
    "agents/sessions": "beta.agents.sessions.create",
    "agents/sessions/[^/]+/events": "beta.agents.sessions.events.create",
    "agents/automations/[^/]+/invocations": "beta.agents.automations.invocations.create",
    "chatkit/sessions": "beta.chatkit.sessions.create",
    "realtime/calls": "realtime.calls.create",
    "realtime/calls/[^/]+/accept": "realtime.calls.accept",
    "realtime/translations/calls": "realtime.translations.calls.create",
    "live/sessions": "live.create",
    "live/sessions/[^/]+/accept": "live.sessions.accept",
    "live/sessions/[^/]+/fork": "live.sessions.fork",
}
"""Maps the path of each other POST request that starts a model's reply to the client's method."""
_WEBSOCKET_RESOURCES = {
    "responses": "Responses",
    "beta.responses": "Responses",
    "realtime": "Realtime",
    "beta.realtime": "Realtime",
    "realtime.translations": "Translations",
    "live": "Live",
    "live.forks": "Forks",
    "live.sideband": "Sideband",
}
"""Maps each attribute of the client that has `connect`, which bypasses `request`, to its class."""


def _match_path[T](options: Any, routes: dict[str, T]) -> T | None:
    """Return the value of the first pattern in `routes` that ends the path of a POST request."""
    if options.method.lower() != "post":
        return None
    path = options.url.partition("?")[0].rstrip("/")
    return next(
        (value for pattern, value in routes.items() if re.search(f"(^|/){pattern}$", path)), None
    )


def get_route(options: Any) -> Route | None:
    """Return the route of the request `options`, if an activation can constrain it."""
    return _match_path(options, _CONSTRAINED_ROUTES)


def is_generation_request(options: Any) -> bool:
    return bool(get_route(options) or _match_path(options, _UNCONSTRAINED_ROUTES))


def validate_route(options: Any) -> None:
    """Raise `UnsupportedModel` if the request `options` would bypass an activation."""
    if method_name := _match_path(options, _UNCONSTRAINED_ROUTES):
        raise create_bypass_error(method_name)
    if not isinstance(options.json_data, dict):
        raise create_bypass_error(f"a request to {options.url} whose body is not a dict")
    if {**options.json_data, **(options.extra_json or {})}.get("background") is True:
        raise create_bypass_error("responses.create with background=True")


def create_bypass_error(name: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"activate() cannot constrain {name}; use chat.completions.create or responses.create, "
        "or move the call outside the activation"
    )


def iterate_websocket_resources() -> Iterator[tuple[str, type]]:
    """Yield the attribute path and the class of each sync and async resource with `connect`."""
    for path, class_name in _WEBSOCKET_RESOURCES.items():
        module = importlib.import_module(f"openai.resources.{path}")
        yield path, getattr(module, class_name)
        yield path, getattr(module, f"Async{class_name}")
