"""Starts a generation task from a prefix of a previous task's output."""

from constrain.decoding.logprobs import describe_token
from constrain.engine.generation_task import GenerationTask


def try_resume_output(
    task: GenerationTask, previous_task: GenerationTask, byte_count: int, suffix: bytes
) -> bool:
    """Start `task` with `byte_count` bytes of `previous_task`'s output, followed by `suffix`.

    Call it before submitting `task`. Return False if the constraint forbids that text, in which
    case `task` must be discarded.
    """
    cursor = task.cursor
    previous_cursor = previous_task.cursor
    vocabulary = cursor.vocabulary
    for token in previous_cursor.tokens:
        if len(cursor.data) + len(vocabulary.pieces[token]) > byte_count:
            break
        task.accept_token(token)
    token_count = len(cursor.tokens)
    cursor.masked_steps = tuple(
        step for step in previous_cursor.masked_steps if step.step_index < token_count
    )
    task.sampler.copy_token_records(previous_task.sampler, token_count)

    suffix_tokens = vocabulary.spell(previous_cursor.data[len(cursor.data) : byte_count] + suffix)
    for token in suffix_tokens or ():
        if task.is_finished or not cursor.allows(token):
            return False
        task.accept_token(token)
        if task.options.logprobs is not None:
            task.sampler.token_logprobs.append(describe_token(vocabulary, token))
    return suffix_tokens is not None and not task.is_finished
