"""The state that a backend holds for one request, outside its shared session."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from constrain.chat.prompts import EncodedPrompt
from constrain.constraints.reply import ReplySpec
from constrain.decoding.options import Options
from constrain.decoding.protocols import Host, Session, VisionBackend
from constrain.errors import InvalidOption


def _accept_output(output: bytes) -> None:
    """Accept every `output`. This is the default of `RequestBinding.validate_output`."""


class RequestBinding(NamedTuple):
    """How a backend runs one request."""

    open_session: Callable[[], Session] | None = None
    """Opens a session dedicated to the request. With None, the request joins the shared session."""
    validate_output: Callable[[bytes], None] = _accept_output
    """Raises `InvalidOutput` if the backend rejects an output that the engine has accepted."""


class PerRequestBackend(ABC):
    """An optional interface of a `Host` whose logits depend on the request's constraint."""

    @abstractmethod
    def bind_request(self, prompt: Sequence[int], reply: ReplySpec) -> RequestBinding:
        """Return the binding for one request that continues `prompt` with `reply`."""


def create_request_binding(
    host: Host, prompt: Sequence[int], options: Options, get_reply: Callable[[], ReplySpec]
) -> RequestBinding:
    """Return how `host` runs a request. `get_reply` is called only if `host` requires the reply.

    Raises:
        InvalidOption: `prompt` has images, and `options` sets `input_logprobs` or `draft`.
    """
    if isinstance(host, PerRequestBackend):
        return host.bind_request(prompt, get_reply())
    if not isinstance(prompt, EncodedPrompt) or prompt.image_inputs is None:
        return RequestBinding()
    if options.input_logprobs is not None or options.draft is not None:
        raise InvalidOption(
            "input_logprobs and draft are not supported for a prompt with images; "
            "omit these options or the images"
        )
    assert isinstance(host, VisionBackend)
    lora = options.lora or {}
    return RequestBinding(functools.partial(host.open_image_session, prompt.image_inputs, lora))
