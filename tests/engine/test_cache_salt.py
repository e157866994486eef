"""Isolation of cached prefixes and draft statistics by `cache_salt`."""

import json

import pytest

import constrain
from constrain.api.request import create_request
from support.scripted_model import (
    LENIENT_OPTIONS,
    ScriptedModel,
    ScriptedModelAdapter,
    ScriptedModelSession,
    create_logits_function,
    get_last_user_text,
)

PREFIX = "Record 4471, of 12 St James Square, as updated on 4 May after a second visit. Status: "
PROMPT = f"{PREFIX}overdue, and referred to the second reviewer for a decision."
OTHER_PROMPT = f"{PREFIX}settled, and closed."
OPTIONS = {"max_tokens": 2, "temperature": 0, **LENIENT_OPTIONS}

pytestmark = pytest.mark.usefixtures("ignore_early_close")


def count_cached_tokens(llm, prompt, cache_salt):
    return constrain.generate(
        llm, None, prompt, cache_salt=cache_salt, **OPTIONS
    ).cached_token_count


@pytest.fixture(params=["scripted", "llama.cpp", "transformers"])
def llm(request):
    """A model that retains its cache in one session, in its native context, or as a copy."""
    if request.param == "scripted":
        return ScriptedModel()
    if request.param == "llama.cpp":
        return constrain.load(request.getfixturevalue("tiny_file"), n_ctx=512)
    return constrain.load(request.getfixturevalue("tiny_model_directory"), backend="transformers")


def test_prefix_is_reused_only_with_same_salt(llm):
    for cache_salt in (None, "a", "b", None):
        assert count_cached_tokens(llm, PROMPT, cache_salt) == 0
        assert count_cached_tokens(llm, PROMPT, cache_salt) > len(PREFIX) // 2


def test_identical_sequences_in_batch_retain_their_salts():
    llm = ScriptedModel()
    llm.open_session(3, {}).release()
    for cache_salt in ("a", "b"):
        assert count_cached_tokens(llm, PROMPT, cache_salt) == 0
    assert count_cached_tokens(llm, PROMPT, "b") > 0
    assert count_cached_tokens(llm, PROMPT, "a") > 0
    assert count_cached_tokens(llm, PROMPT, None) == 0


def test_salts_persist_when_backend_alternates_between_contexts(tiny_file):
    llm = constrain.load(tiny_file, n_ctx=512)

    def count_in_batch_context(cache_salt):
        (result,) = constrain.generate_many(llm, None, [PROMPT], cache_salt=cache_salt, **OPTIONS)
        return result.cached_token_count

    assert count_cached_tokens(llm, PROMPT, "a") == count_in_batch_context("b") == 0
    assert count_cached_tokens(llm, PROMPT, "a") == count_in_batch_context("b") > 0
    assert count_cached_tokens(llm, PROMPT, "b") == count_in_batch_context("a") == 0


def test_sequence_that_backend_changes_between_sessions_is_not_reused():
    class TrimmingSession(ScriptedModelSession):
        def release(self):
            self.truncate(0, 20)
            super().release()

    llm = ScriptedModel()
    llm.session = TrimmingSession(llm, 1)
    count_cached_tokens(llm, PROMPT, "a")
    assert count_cached_tokens(llm, PROMPT, None) == 0


@pytest.mark.parametrize("can_rewind", [True, False])
@pytest.mark.parametrize("is_concurrent", [True, False])
def test_forward_passes_do_not_depend_on_prompt_with_another_salt(can_rewind, is_concurrent):
    """A wait for a shared prefix, or a checkpoint at its end, would reveal the prefix's length."""

    def record_feed_ranges(private_prompt):
        llm = ScriptedModel(can_rewind=can_rewind)
        llm.open_session(16, {}).release()
        feed_ranges = []
        llm.forward_pass_hook = lambda feeds: feed_ranges.append(
            [(feed.start, len(feed.tokens)) for feed in feeds]
        )
        tasks = []
        for prompt, cache_salt in ((private_prompt, "a"), ([*b"x" * 90], "b")):
            request = create_request(llm, OPTIONS | {"max_tokens": 1, "cache_salt": cache_salt})
            tasks.append(request.create_output(None, prompt).task)
            driver = request.get_driver()
            (driver.submit_task if is_concurrent else driver.run_task)(tasks[-1])
        driver.wait_until(lambda: all(task.is_done for task in tasks))
        return feed_ranges

    assert record_feed_ranges([*b"x" * 60, *b"y" * 30]) == record_feed_ranges([*b"y" * 90])


def test_recurrent_checkpoint_is_reused_only_with_same_salt():
    llm = ScriptedModel(can_rewind=False)
    for prompt in (PROMPT, OTHER_PROMPT):
        count_cached_tokens(llm, prompt, "a")
    assert count_cached_tokens(llm, f"{PREFIX}new", "b") == 0
    assert count_cached_tokens(llm, f"{PREFIX}new", "a") > 0


def test_lookahead_does_not_store_prompt_without_its_salt():
    llm = ScriptedModel(create_logits_function(lambda _: "250"))
    messages = [{"role": "user", "content": PROMPT}]
    bounded_integer = {"type": "integer", "maximum": 100}
    assert constrain.generate(
        llm, bounded_integer, messages, cache_salt="a", temperature=0, **LENIENT_OPTIONS
    ).spoils
    assert count_cached_tokens(llm, messages, None) == 0


def test_classify_stores_prompt_with_its_salt():
    llm = ScriptedModel(create_logits_function(lambda _: "yes"))
    messages = [{"role": "user", "content": PROMPT}]
    constrain.classify(llm, ["yes", "no"], messages, cache_salt="a")
    assert count_cached_tokens(llm, messages, None) == 0
    assert count_cached_tokens(llm, messages, "a") > 0


def test_drafts_do_not_depend_on_outputs_with_another_salt():
    statuses = ["overdue", "settled"]
    schema = {
        "type": "object",
        "properties": {"status": {"enum": statuses}},
        "required": ["status"],
    }

    def generate_answer(prompt):
        return json.dumps({"status": statuses[int(get_last_user_text(prompt))]})

    def count_draft_tokens(previous_text, previous_salt):
        llm = ScriptedModel(create_logits_function(generate_answer))
        for text, cache_salt in [(previous_text, previous_salt)] * 8 + [("0", "b")]:
            messages = [{"role": "user", "content": text}]
            result = constrain.generate(llm, schema, messages, cache_salt=cache_salt, temperature=0)
        return result.drafted_token_count, result.accepted_token_count

    assert count_draft_tokens("0", "b") != count_draft_tokens("1", "b")
    assert count_draft_tokens("0", "a") == count_draft_tokens("1", "a")


def test_draft_model_reuses_prefix_only_with_same_salt(tiny_file, monkeypatch):
    from constrain.backends.llama_cpp.sessions.session import LlamaSession

    llm = constrain.load(tiny_file, n_ctx=512)
    draft = constrain.DraftModel(constrain.load(tiny_file, n_ctx=512))
    feed_starts = []
    evaluate = LlamaSession.evaluate

    def record_and_evaluate(session, feeds):
        feed_starts.extend(feed.start for feed in feeds)
        return evaluate(session, feeds)

    def count_uncached_prefills(cache_salt):
        feed_starts.clear()
        constrain.generate(llm, None, PROMPT, draft=draft, cache_salt=cache_salt, **OPTIONS)
        return feed_starts.count(0)

    monkeypatch.setattr(LlamaSession, "evaluate", record_and_evaluate)
    assert [count_uncached_prefills(cache_salt) for cache_salt in "aab"] == [2, 0, 2]


def test_salts_persist_for_model_without_weak_references():
    class SlottedModel:
        __slots__ = ("host",)

    class SlottedModelAdapter(ScriptedModelAdapter):
        def supports(self, llm):
            return isinstance(llm, SlottedModel)

        def host(self, llm, tokenizer):
            return llm.host

    constrain.register_adapter(SlottedModelAdapter())
    llm = SlottedModel()
    llm.host = ScriptedModel()
    assert count_cached_tokens(llm, PROMPT, "a") == 0
    assert count_cached_tokens(llm, PROMPT, "a") > 0
    assert count_cached_tokens(llm, PROMPT, None) == 0


def test_empty_salt_is_rejected():
    with pytest.raises(constrain.InvalidOption, match="cache_salt"):
        count_cached_tokens(ScriptedModel(), PROMPT, "")
