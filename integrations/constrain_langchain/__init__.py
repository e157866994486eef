"""LangChain integration: a chat model, and `constrain.activate` support for LangChain's models."""

from typing import TYPE_CHECKING, Any

import constrain

if TYPE_CHECKING:
    from constrain_langchain.chat_model import ChatConstrained

__all__ = ["ChatConstrained"]


def __getattr__(name: str) -> Any:
    # The import is lazy because constrain loads this package's adapter for any unrecognized
    # object, even if LangChain is not installed.
    if name != "ChatConstrained":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from constrain_langchain import chat_model
    except ModuleNotFoundError as error:
        raise constrain.MissingExtra(error.name, "langchain") from error
    return chat_model.ChatConstrained
