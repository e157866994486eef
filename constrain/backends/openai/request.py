"""One call of a public function on a remote server."""

from asyncio import AbstractEventLoop
from collections.abc import Mapping
from typing import Any

from constrain.backends.openai import constraint_serialization, parameters
from constrain.backends.openai.driver import RemoteDriver
from constrain.backends.openai.output import RemoteOutput, RemoteTarget
from constrain.backends.openai.schemas import Json
from constrain.backends.openai.server import Client
from constrain.backends.request import BaseRequest
from constrain.chat import messages as chat
from constrain.chat.prompts import Prompt
from constrain.constraints.base import build_full_instruction
from constrain.constraints.conversion import as_constraint
from constrain.constraints.text import UNCONSTRAINED
from constrain.constraints.tools import ToolsConstraint
from constrain.decoding.options import parse_options, validate_dialect, validate_stop_strings
from constrain.errors import InvalidOption
from constrain.results import Producer


class RemoteRequest(BaseRequest):
    """A request to a model on an OpenAI-compatible server.

    Unlike `user_options`, each of `default_options` is dropped if the server rejects it.
    """

    def __init__(
        self,
        client: Client,
        user_options: Mapping[str, Any],
        default_options: Mapping[str, Any] | None = None,
    ) -> None:
        user_options = dict(user_options)
        dialect = validate_dialect(user_options.pop("dialect", None))
        model = user_options.pop("model", None)
        extra_body = user_options.pop("extra_body", None) or {}
        self.target = RemoteTarget(client, model, dialect, extra_body, parse_options(user_options))
        super().__init__(parse_options({**(default_options or {}), **user_options}), Producer())
        parameters.validate_remote_options(self.options)

    def get_driver(self, event_loop: AbstractEventLoop | None = None) -> RemoteDriver:
        if event_loop is None:
            self.target.require_sync_client()
        return RemoteDriver(event_loop)

    def validate_constraint(self, constraint: object) -> None:
        self.create_output(constraint, ".")

    def create_output(
        self,
        constraint: object,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        added_fields: Json | None = None,
    ) -> RemoteOutput:
        compiled_constraint = UNCONSTRAINED if constraint is None else as_constraint(constraint)
        constraint_serialization.validate_remote_constraint(compiled_constraint)
        validate_stop_strings(
            self.options,
            compiled_constraint.answer_constraint
            if isinstance(compiled_constraint, ToolsConstraint)
            else compiled_constraint,
        )
        user_messages: Any = (
            [chat.create_message("user", prompt)] if isinstance(prompt, str) else prompt
        )
        if not chat.is_message_list(user_messages):
            raise InvalidOption(
                f"prompt must be a str or a list of messages on a remote server, not {prompt!r:.80}"
            )
        messages = [chat.serialize_message(message) for message in user_messages]
        if self.options.system_prompt is not None:
            messages = chat.prepend_system_prompt(messages, self.options.system_prompt)
        if self.options.show_constraint and (
            instruction := build_full_instruction(compiled_constraint)
        ):
            messages = chat.append_instruction(messages, instruction)
        options = self._get_options(max_tokens)
        return RemoteOutput(self.target, compiled_constraint, messages, options, added_fields or {})
