"""The model and options of one call to a public function, and the creation of its outputs."""

import functools
from asyncio import AbstractEventLoop
from collections.abc import Mapping, Sequence
from typing import Any

from constrain.backends import registry
from constrain.backends.drivers import get_model_driver
from constrain.backends.request import BaseRequest
from constrain.chat.prompts import EncodedPrompt, Prompt, PromptEncoder
from constrain.constraints.base import Constraint
from constrain.constraints.conversion import as_constraint
from constrain.constraints.reply import ReplySpec
from constrain.constraints.text import UNCONSTRAINED
from constrain.decoding.constrained_sampler import LogitsProcessorFunction
from constrain.decoding.options import parse_options, validate_stop_strings
from constrain.decoding.token_healing import is_missing_trailing_space
from constrain.engine.driver import SchedulerDriver
from constrain.engine.generation_task import StopPredicate
from constrain.engine.request import LocalOutput
from constrain.errors import InvalidOption, PromptTooLong
from constrain.results import Producer


def create_request(llm: object, user_options: Mapping[str, Any]) -> BaseRequest:
    """Return a `LocalRequest` or a `RemoteRequest`, depending on the model that `llm` wraps."""
    model = registry.resolve_adapter_layers(llm, user_options.get("tokenizer"))[-1]
    if not model.is_remote:
        return LocalRequest(llm, user_options)
    from constrain.backends.openai.request import RemoteRequest

    return RemoteRequest(model.llm, user_options)


def validate_remote_only_options(layer: registry.AdapterLayer, **options: object) -> None:
    """Raise `InvalidOption` if `layer` is local and any of `options` is not None."""
    for name, value in options.items():
        if value is not None and not layer.is_remote:
            raise InvalidOption(f"{name} is only for an openai client; omit it for a local model")


class LocalRequest(BaseRequest):
    """A request to a model that runs in this process."""

    def __init__(self, llm: object, user_options: Mapping[str, Any]) -> None:
        user_options = dict(user_options)
        model = registry.resolve_adapter_layers(llm, user_options.pop("tokenizer", None))[-1]
        remote_options = {
            name: user_options.pop(name, None) for name in ("dialect", "model", "extra_body")
        }
        validate_remote_only_options(model, **remote_options)
        self.host = model.adapter.host(model.llm, model.tokenizer)
        self._driver = get_model_driver(model.llm, self.host)
        super().__init__(parse_options(user_options), Producer(self.host.name))
        self.host.check(self.options)
        for token in (*self.options.logit_bias, *self.options.banned_tokens):
            if token >= len(self.host.vocabulary):
                raise InvalidOption(
                    f"token {token} in logit_bias or banned_tokens is not in the model's "
                    f"vocabulary of {len(self.host.vocabulary)} tokens"
                )

    def get_driver(self, event_loop: AbstractEventLoop | None = None) -> SchedulerDriver:
        return self._driver

    def validate_constraint(self, constraint: object) -> None:
        self.create_output(constraint, [0])

    def create_prompt_encoder(self, constraint: Constraint | None = None) -> PromptEncoder:
        options = self.options
        return PromptEncoder(
            self.host,
            constraint,
            system_prompt=options.system_prompt,
            include_constraint_instruction=options.show_constraint,
            chat_template=options.chat_template,
            chat_template_kwargs=options.chat_template_kwargs,
            thinking=options.thinking,
        )

    def encode_prompt(self, prompt: Prompt, constraint: Constraint | None = None) -> EncodedPrompt:
        """Return the tokens of `prompt`. Raise `PromptTooLong` if they fill the context."""
        tokens = (
            prompt
            if isinstance(prompt, EncodedPrompt)
            else self.create_prompt_encoder(constraint).encode_prompt(prompt)
        )
        if not tokens:
            raise InvalidOption(
                "prompt is empty, and this model has no start token; pass a non-empty prompt"
            )
        if len(tokens) >= self.host.context_size:
            raise PromptTooLong(len(tokens), self.host.context_size)
        return tokens

    def create_output(
        self,
        constraint: object,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        processors: Sequence[LogitsProcessorFunction] = (),
        should_stop: StopPredicate | None = None,
        record_confidence: bool = False,
        original_prompt: Prompt | None = None,
    ) -> LocalOutput:
        """Create the output for `prompt`, without running it.

        `max_tokens` overrides the option of the same name. `original_prompt` is `prompt` without
        the constraint instruction. For the other arguments, see `LocalOutput`.
        """
        options = self._get_options(max_tokens)
        compiled_constraint = UNCONSTRAINED if constraint is None else as_constraint(constraint)
        tokens = self.encode_prompt(prompt, compiled_constraint)
        reply = ReplySpec.from_constraint(compiled_constraint, tokens.reply_format)
        validate_stop_strings(options, reply.constraint)
        return LocalOutput(
            self.host,
            self._driver,
            reply,
            tokens,
            options,
            allow_leading_space=is_missing_trailing_space(self.host.vocabulary, tokens),
            # Token ids that the caller passes are never changed.
            enable_token_healing=isinstance(prompt, str)
            and not compiled_constraint.is_unconstrained,
            processors=processors,
            should_stop=should_stop,
            record_confidence=record_confidence,
            encode_original_prompt=None
            if original_prompt is None or tokens.image_inputs is not None
            else functools.partial(self.encode_prompt, original_prompt, compiled_constraint),
        )
