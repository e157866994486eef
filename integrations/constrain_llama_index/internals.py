"""Accessors for LlamaIndex's private attributes. No other module may access them directly."""

import copy
from typing import Any


def get_model(llm: Any) -> Any:
    return llm._model


def get_tokenizer(llm: Any) -> Any:
    return getattr(llm, "_tokenizer", None)


def copy_with_model(llm: Any, model: Any) -> Any:
    """Return a shallow copy of the wrapper `llm` that uses `model`."""
    llm_copy = llm.model_copy()
    llm_copy._model = model
    return llm_copy


def prepend_system_prompt(llm: Any, messages: Any) -> Any:
    return llm._extend_messages(messages)


def get_llm(component: Any) -> Any:
    """Return the LLM of `component`, a program or a response synthesizer."""
    return component._llm


def copy_with_llm(program: Any, llm: Any) -> Any:
    program_copy = copy.copy(program)
    program_copy._llm = llm
    return program_copy


def is_streaming_with_output_class(synthesizer: Any) -> bool:
    return bool(synthesizer._streaming) and synthesizer._output_cls is not None


def get_clients(llm: Any) -> list[Any]:
    """Return the async and sync OpenAI clients of `llm`, which creates them lazily."""
    return [llm._get_aclient(), llm._get_client()]
