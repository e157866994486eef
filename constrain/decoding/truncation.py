"""Policies, messages and warnings for outputs that did not reach an end token."""

import warnings
from typing import Literal

from constrain.errors import ClosedEarlyWarning
from constrain.results import FinishReason

type OnBudget = Literal["raise", "close"]
type OnSpoiled = Literal["raise", "keep"]

TOKEN_LIMIT_FINISH_REASONS = (FinishReason.MAX_TOKENS, FinishReason.TOKEN_LIMIT)
TRUNCATION_MESSAGES = {
    FinishReason.MAX_TOKENS: "max_tokens ran out",
    FinishReason.TOKEN_LIMIT: "the context window is full",
    FinishReason.STOP_SEQUENCE: "a stop string or stopping criterion truncated it",
    FinishReason.TIME_LIMIT: "the time limit expired",
    FinishReason.CANCELLED: "it was cancelled",
}


def warn_closed_early() -> None:
    warnings.warn(
        "the token budget ran out, so the output was closed early and may contain "
        "forced text; increase max_tokens",
        ClosedEarlyWarning,
        stacklevel=3,
    )
