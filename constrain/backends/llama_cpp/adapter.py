"""The adapter for `llama_cpp.Llama`."""

from collections.abc import Callable
from typing import Any

from llama_cpp import Llama

from constrain.activation.dispatcher import Dispatcher
from constrain.activation.hooks import uninstall_noop
from constrain.backends.adapter import Adapter
from constrain.backends.llama_cpp.host import LlamaHost
from constrain.backends.llama_cpp.sessions.resources import get_llama_resources
from constrain.decoding.protocols import Host
from constrain.matchers.vocabulary import Vocabulary


class LlamaAdapter(Adapter):
    name = "llama_cpp.Llama"

    def supports(self, llm: Any) -> bool:
        return isinstance(llm, Llama)

    def vocabulary(self, llm: Llama, tokenizer: Any) -> Vocabulary:
        return get_llama_resources(llm).vocabulary

    def install(self, llm: Llama, dispatcher: Dispatcher) -> Callable[[], None]:
        """Check only that `llm` is open, because `hooks.interception` installs permanent hooks."""
        with get_llama_resources(llm).lifetime.keep_alive():
            return uninstall_noop

    def host(self, llm: Llama, tokenizer: Any) -> Host:
        return LlamaHost(llm)
