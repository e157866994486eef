"""The adapter that supports `constrain.activate` on LlamaIndex's `OpenAILike`.

The hooks on the wrapper's OpenAI clients enforce the constraint.
"""

from collections.abc import Callable
from typing import Any

import constrain
from constrain_llama_index import adapter, internals, program_patches


class OpenAILikeAdapter(constrain.Adapter):
    name = "LlamaIndex's OpenAILike"

    def supports(self, llm: Any) -> bool:
        return adapter.is_instance_by_path(llm, adapter.OPENAI_CLASS_PATH)

    def clients(self, llm: Any) -> list[Any]:
        if not llm.reuse_client:
            raise constrain.UnsupportedModel(
                "reuse_client=False creates a new client for each call, which constrain.activate "
                "cannot hook; set reuse_client=True"
            )
        return internals.get_clients(llm)

    def install(self, llm: Any, dispatcher: constrain.Dispatcher) -> Callable[[], None]:
        program_patches.patch_program_streams()
        original_class: type = type(llm)
        object.__setattr__(llm, "__class__", adapter.get_hooked_class(llm))
        return lambda: object.__setattr__(llm, "__class__", original_class)
