"""Estimates label probabilities from the `top_logprobs` that a server reports for each token."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from constrain.backends.openai import server
from constrain.backends.openai.dialects import DIALECTS
from constrain.backends.openai.protocol import ResponseToken
from constrain.backends.openai.request import RemoteRequest
from constrain.chat.messages import Messages
from constrain.constraints.text import choice
from constrain.results import FinishReason

_TOP_LOGPROBS = 20
"""The maximum `top_logprobs` that OpenAI supports."""
_MAX_TOKENS = 2048
"""A higher limit lets longer reasoning end, and lets a model that repeats itself waste more."""


def fetch_label_logprobs(
    client: server.Client, labels: list[str], messages: Messages, options: Mapping[str, Any]
) -> dict[str, float]:
    """Return the estimated log probability of each of `labels` as the answer to `messages`.

    If no label appears in the unconstrained answer, a constrained request selects one.
    """
    target = RemoteRequest(client, options).target
    dialect = target.dialect or server.fetch_model_list(
        target.require_sync_client()
    ).detect_dialect(target.model)
    default_options: dict[str, Any] = {"temperature": 0}
    if DIALECTS[dialect].can_disable_reasoning:
        default_options["thinking"] = False
    request = RemoteRequest(client, options, default_options)
    output = request.create_output(
        None,
        messages,
        max_tokens=_MAX_TOKENS,
        added_fields={"logprobs": True, "top_logprobs": _TOP_LOGPROBS},
    )
    output.run()
    generation = output.get_result()
    # If the server reports no logprobs, treat the answer as one token with probability 1.
    tokens = output.answer_tokens or [
        ResponseToken.model_validate({"token": generation.text.rstrip(" .\n"), "logprob": 0})
    ]
    probabilities = dict.fromkeys(labels, 0.0)
    # Reasoning that the prompt has opened is indistinguishable from an answer until it ends.
    if generation.finish_reason is not FinishReason.MAX_TOKENS or generation.reasoning:
        for label, probability in _iterate_label_probabilities(labels, tokens):
            probabilities[label] += probability
    if not any(probabilities.values()):
        output = request.create_output(choice(labels), messages)
        output.run()
        probabilities[output.get_result().text] = sys.float_info.min
    return {
        label: math.log(probability) if probability else -math.inf
        for label, probability in probabilities.items()
    }


def _iterate_label_probabilities(
    labels: list[str], tokens: list[ResponseToken]
) -> Iterator[tuple[str, float]]:
    """Yield each contribution of `tokens` to the probability of a label.

    Labels that diverge from the answer at the same token share that token's probability equally.
    """
    prefix = ""
    prefix_probability = 1.0
    for index, sampled_token in enumerate(tokens):
        for token in sampled_token.top_logprobs or (sampled_token,):
            text = (prefix + token.token).lstrip()
            matching_labels = _find_labels_with_prefix(text, labels) if token.token else []
            if matching_labels and token.token == sampled_token.token and index + 1 < len(tokens):
                continue
            if not matching_labels and not token.token.strip()[:1].isalnum():
                # This token terminates the answer.
                matching_labels = [
                    label for label in labels if label.casefold() == prefix.strip().casefold()
                ]
            best_matches = [label for label in matching_labels if label == text] or matching_labels
            for label in best_matches:
                yield label, prefix_probability * math.exp(token.logprob) / len(best_matches)
        prefix += sampled_token.token
        prefix_probability *= math.exp(sampled_token.logprob)
        if prefix.strip() and not (
            sampled_token.token and _find_labels_with_prefix(prefix.lstrip(), labels)
        ):
            return


def _find_labels_with_prefix(prefix: str, labels: list[str]) -> list[str]:
    return [label for label in labels if prefix and label.casefold().startswith(prefix.casefold())]
