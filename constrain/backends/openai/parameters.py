"""Converts the options of a call to request fields, and rejects unsupported options."""

from constrain.backends.openai.constraint_serialization import Route
from constrain.backends.openai.dialects import DIALECTS
from constrain.backends.openai.schemas import Json
from constrain.chat import reasoning
from constrain.decoding.options import Dialect, Options
from constrain.errors import InvalidOption

_LOCALLY_APPLIED_OPTIONS = ("system_prompt", "show_constraint", "thinking")
_CLIENT_SIDE_OPTIONS = ("on_spoiled", "answer_first")
"""Options that are not sent to a third-party server, and only change the request sequence."""


def validate_remote_options(options: Options) -> None:
    """Raise `InvalidOption` for an option that no remote server supports."""
    for name in sorted(
        _get_explicit_options(options).keys() - DIALECTS["constrain"].option_fields.keys()
    ):
        hint = "use a local model"
        if name in ("time_limit", "cancel"):
            hint = "set a timeout on the client, or cancel an async call"
        raise InvalidOption(f"a remote server does not support {name}; {hint}")


def _get_explicit_options(options: Options) -> Json:
    """Return the options that the caller set. The server's defaults apply to the others."""
    explicit_options = {name: getattr(options, name) for name in options.model_fields_set}
    return {
        name: value
        for name, value in explicit_options.items()
        if value not in (None, (), {}) and name not in _LOCALLY_APPLIED_OPTIONS
    }


def adapt_fields(body: Json, dialect: Dialect) -> Json:
    """Return `body` with the field names and values that `dialect` requires."""
    traits = DIALECTS[dialect]
    body = dict(body)
    for name, server_name in traits.renamed_fields.items():
        if (value := body.pop(name, None)) is not None:
            body[server_name] = value
    for name, (value, server_value) in traits.replaced_values.items():
        if body.get(name) == value:
            body[name] = server_value
    return body


def serialize_options(options: Options, dialect: Dialect, route: Route) -> Json:
    """Return `options` as request fields. Raise `InvalidOption` for one that `dialect` lacks."""
    fields = {}
    field_names = DIALECTS[dialect].option_fields
    for name, value in _get_explicit_options(options).items():
        if name in field_names:
            fields[field_names[name]] = value
        elif name not in _CLIENT_SIDE_OPTIONS and (name, value) != ("on_budget", "raise"):
            raise InvalidOption(
                f"a server with dialect={dialect!r} does not support {name}={value!r}; omit it"
            )
    if options.thinking is None:
        return fields
    if "chat_template_kwargs" not in field_names:
        effort = "medium" if options.thinking else "none"
        return fields | (
            {"reasoning": {"effort": effort}}
            if route == "responses"
            else {"reasoning_effort": effort}
        )
    variables = {
        **fields.get("chat_template_kwargs", {}),
        **reasoning.create_reasoning_variables(options.thinking),
    }
    return fields | {"chat_template_kwargs": variables}
