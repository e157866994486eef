"""Prevention of repeated calls to a tool whose result the model has already received."""

import numpy as np

from constrain.constraints.reply import ReplySpec
from constrain.matchers.base import Matcher
from constrain.matchers.vocabulary import LogitsArray, Vocabulary


def is_at_tool_call_start(reply: ReplySpec, matcher: Matcher, data: bytes) -> bool:
    """Return True if a required tool call starts directly after the output `data`."""
    if matcher.is_reasoning:
        return False
    generated_text = data.strip()
    if not generated_text:
        return not reply.reply_format.is_reasoning_open
    reasoning_format = reply.reply_format.reasoning_format
    if reasoning_format is None:
        return False
    end_marker = reasoning_format.end.strip() or reasoning_format.end
    return (
        generated_text.endswith(end_marker.encode()) and not matcher.split_output(data, True).calls
    )


def can_answer_tool_result(reply: ReplySpec, matcher: Matcher, data: bytes) -> bool:
    """Return True if the next token selects between another call and a constrained answer."""
    if not reply.reply_format.is_after_tool_result or reply.tools is None or matcher.is_reasoning:
        return False
    segment = matcher.get_active_segment()
    is_inside_segment = segment is not None and (segment.pointer or segment.start < len(data))
    return not (
        is_inside_segment
        or reply.constraint.is_unconstrained
        or matcher.split_output(data, True).calls
    )


def redistribute_probability_to_answer(
    reply: ReplySpec, vocabulary: Vocabulary, logits: LogitsArray, masked_logits: LogitsArray
) -> None:
    """Add the forbidden tokens' probability to the answer's first tokens in `masked_logits`.

    A model whose top token starts a prose answer does not intend to repeat its tool call.
    """
    is_forbidden = masked_logits == -np.inf
    if not is_forbidden[logits.argmax()]:
        return
    first_token_mask, _ = reply.constraint.create_matcher(vocabulary).compute_token_masks()
    answer_tokens = np.flatnonzero(first_token_mask[: len(logits)])
    answer_tokens = answer_tokens[~is_forbidden[answer_tokens]]
    if len(answer_tokens):
        answer_logit = np.logaddexp.reduce(logits[answer_tokens])
        masked_logits[answer_tokens] += (
            np.logaddexp(answer_logit, np.logaddexp.reduce(logits[is_forbidden])) - answer_logit
        )
