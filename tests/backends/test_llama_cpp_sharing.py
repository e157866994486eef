"""Tests of concurrent calls and `close` on one `Llama`, with tiny models and random weights."""

import asyncio
import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import pytest

import constrain
from support import tiny_models

WORD_CONSTRAINT = constrain.regex("[a-z]{24}")
GREEDY_OPTIONS = {"temperature": 0, "max_tokens": 40}
MESSAGES = [{"role": "user", "content": "Hi"}]


def collect_text(response):
    responses = [response] if isinstance(response, dict) else response
    choices = [chunk["choices"][0] for chunk in responses]
    return "".join(
        choice.get("text") or choice.get("message", choice.get("delta", {})).get("content", "")
        for choice in choices
    )


@pytest.fixture
def tiny_llama(tiny_file):
    # Use flash attention, as the batch context does, so that results do not depend on batching.
    return constrain.load(tiny_file, n_ctx=512, n_threads=1, flash_attn=True)


@pytest.fixture(scope="module")
def mamba_file(tiny_file, tmp_path_factory):
    return tiny_models.save_mamba(tiny_file, tmp_path_factory.mktemp("mamba") / "mamba.gguf")


@pytest.fixture
def decode_batches(monkeypatch):
    """The sequence id of each token, for each `llama_decode` call of the scheduler."""
    batches = []
    original_decode = llama_cpp.llama_decode

    def record_and_decode(context, batch):
        batches.append([batch.seq_id[index][0] for index in range(batch.n_tokens)])
        return original_decode(context, batch)

    monkeypatch.setattr(llama_cpp, "llama_decode", record_and_decode)
    return batches


@pytest.fixture
def live_contexts(monkeypatch):
    """The native contexts that have been created and not freed."""
    handles = set()
    original_init = llama_cpp.llama_cpp.llama_init_from_model
    original_free = llama_cpp.llama_cpp.llama_free

    def create_context(*arguments):
        handles.add(context := original_init(*arguments))
        return context

    def free_context(context):
        handles.discard(context)
        original_free(context)

    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_init_from_model", create_context)
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_free", free_context)
    return handles


def test_activation_calls_and_generate_share_one_batch(tiny_llama, decode_batches):
    def create_streams():
        with constrain.activate(tiny_llama, WORD_CONSTRAINT, answer_first=False):
            return [
                tiny_llama("a", stream=True, seed=1, max_tokens=40),
                tiny_llama.create_chat_completion(MESSAGES, stream=True, **GREEDY_OPTIONS),
            ]

    def generate_text():
        return constrain.generate(tiny_llama, WORD_CONSTRAINT, "c", seed=2).text

    sequential_texts = [*map(collect_text, create_streams()), generate_text()]
    decode_batches.clear()
    started_streams = [itertools.chain([next(stream)], stream) for stream in create_streams()]
    generated_text = generate_text()
    assert [*map(collect_text, started_streams), generated_text] == sequential_texts
    assert max(len(set(batch)) for batch in decode_batches) == 3 and len(decode_batches) < 30


def test_single_caller_allocates_no_extra_context(tiny_llama, live_contexts):
    with constrain.activate(tiny_llama, WORD_CONSTRAINT):
        tiny_llama("a", **GREEDY_OPTIONS)
    constrain.generate(tiny_llama, WORD_CONSTRAINT, "b")
    asyncio.run(constrain.agenerate(tiny_llama, WORD_CONSTRAINT, "c"))
    assert not live_contexts


def test_stop_string_raises_after_concurrent_call_decodes_past_it(tiny_llama, ignore_early_close):
    def capture_stop_error(run_concurrent_call):
        with constrain.activate(tiny_llama, constrain.regex("[a-z]{4}(-[a-z]{4})*")):
            chunks = tiny_llama(
                "a", stream=True, stop="-", logit_bias={dash_token: 99}, **GREEDY_OPTIONS
            )
        next(chunks)
        run_concurrent_call()
        with pytest.raises(constrain.GenerationFailed, match="stop string") as exception_info:
            list(chunks)
        return str(exception_info.value), exception_info.value.text

    dash_token = tiny_llama.tokenize(b"-")[-1]
    long_constraint = constrain.regex("[a-z]{50}")
    assert capture_stop_error(
        lambda: constrain.generate(tiny_llama, long_constraint, "b")
    ) == capture_stop_error(lambda: None)


def test_logits_processor_runs_in_calling_thread(tiny_llama):
    threads = set()

    def record_thread(input_ids, logits):
        threads.add(threading.current_thread())
        return logits

    with constrain.activate(tiny_llama, WORD_CONSTRAINT):
        expected = collect_text(tiny_llama("a", **GREEDY_OPTIONS))
        paused_stream = tiny_llama("a", stream=True, **GREEDY_OPTIONS)
        first_chunk = next(paused_stream)
        assert (
            collect_text(tiny_llama("a", logits_processor=[record_thread], **GREEDY_OPTIONS))
            == expected
        )
        assert collect_text([first_chunk, *paused_stream]) == expected
    assert threads == {threading.current_thread()}


def test_unseeded_calls_derive_seeds_from_set_seed(tiny_llama):
    def generate_twice():
        tiny_llama.set_seed(7)
        with constrain.activate(tiny_llama, WORD_CONSTRAINT):
            return [collect_text(tiny_llama("a", max_tokens=40)) for _ in range(2)]

    first_text, second_text = generate_twice()
    assert first_text != second_text and generate_twice() == [first_text, second_text]


def test_context_allocation_failure_warns_and_serializes_calls(tiny_llama, monkeypatch):
    prompts = ["a", "b", "c"]
    expected = [
        constrain.generate(tiny_llama, WORD_CONSTRAINT, prompt, **GREEDY_OPTIONS).text
        for prompt in prompts
    ]
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_init_from_model", lambda *_: None)
    with pytest.warns(RuntimeWarning, match="one at a time"):
        results = list(
            constrain.generate_many(tiny_llama, WORD_CONSTRAINT, prompts, **GREEDY_OPTIONS)
        )
    assert [result.text for result in results] == expected


def test_long_prompts_are_evaluated_once_without_log_output(
    tiny_llama, decode_batches, capfd, disable_drafting
):
    disable_drafting(tiny_llama)
    prompts = [chr(65 + index) * 450 for index in range(16)]
    results = list(constrain.generate_many(tiny_llama, WORD_CONSTRAINT, prompts, **GREEDY_OPTIONS))
    total_token_count = sum(
        result.input_token_count + result.generated_token_count for result in results
    )
    assert sum(map(len, decode_batches)) <= total_token_count
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("is_batched", [True, False])
def test_recurrent_model_reuses_shared_prefix(mamba_file, decode_batches, is_batched):
    prompts = [f"{'shared' * 30}{suffix}:" for suffix in "abcdefgh"]
    fresh_models = (constrain.load(mamba_file, n_ctx=256, n_threads=1) for _ in prompts)
    expected = [
        constrain.generate(llm, WORD_CONSTRAINT, prompt, **GREEDY_OPTIONS).text
        for llm, prompt in zip(fresh_models, prompts, strict=True)
    ]
    mamba = constrain.load(mamba_file, n_ctx=256, n_threads=1)
    decode_batches.clear()
    if is_batched:
        results = list(constrain.generate_many(mamba, WORD_CONSTRAINT, prompts, **GREEDY_OPTIONS))
    else:
        results = [
            constrain.generate(mamba, WORD_CONSTRAINT, prompt, **GREEDY_OPTIONS)
            for prompt in prompts
        ]
    assert [result.text for result in results] == expected and len(set(expected)) > 2
    assert sum(map(len, decode_batches)) < (1 if is_batched else 2) * 182 + 8 * 28


class VisionHandler:
    """A mock vision chat handler that evaluates its prompt and then passes placeholder ids."""

    def __init__(self, image):
        self.image = image

    def __call__(self, *, llama, stream, **_):
        llama.reset()
        llama.eval(llama.tokenize(self.image))
        llama.input_ids[1 : llama.n_tokens] = 0
        prompt = llama.input_ids[: llama.n_tokens].tolist()
        return llama.create_completion(prompt, stream=stream, **GREEDY_OPTIONS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("constraint", [WORD_CONSTRAINT, constrain.regex("seen: [a-z]{12}")])
@pytest.mark.parametrize("fixture_name", ["mamba_file", "tiny_file"])
def test_prompt_evaluated_by_vision_handler_is_preserved(request, fixture_name, constraint, stream):
    llm = constrain.load(request.getfixturevalue(fixture_name), n_ctx=256, n_threads=1)
    answers = []
    for image in ("a cat", "1 + 2"):
        expected = constrain.generate(
            llm, constraint, image, answer_first=False, **GREEDY_OPTIONS
        ).text
        llm.chat_handler = VisionHandler(image.encode())
        with constrain.activate(llm, constraint, answer_first=False):
            response = llm.create_chat_completion(MESSAGES, stream=stream)
            llm("another call in between", **GREEDY_OPTIONS)
            llm.reset()
        answers.append(collect_text(response))
        assert answers[-1] == expected
    assert answers[0] != answers[1]


def test_llama_generate_resumes_after_preemption(tiny_llama):
    def generate_tokens():
        tiny_llama.set_seed(3)
        return tiny_llama.generate(tiny_llama.tokenize(b"alpha"), temp=1.5)

    expected = list(itertools.islice(generate_tokens(), 12))
    with constrain.shared(tiny_llama):
        actual = []
        for token in itertools.islice(generate_tokens(), 12):
            actual.append(token)
            constrain.generate(tiny_llama, WORD_CONSTRAINT, "something else")
            tiny_llama("and a free call", max_tokens=2)
    assert actual == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"logits_all": True}])
def test_fully_forced_chat_completion_runs_no_forward_pass(
    gguf_file, options, stream, decode_batches
):
    llm = constrain.load(gguf_file, n_ctx=256, **options)
    with constrain.activate(llm, constrain.choice(["yes"]), answer_first=False):
        assert collect_text(llm.create_chat_completion(MESSAGES, stream=stream)) == "yes"
    assert llm.n_tokens == 0 and not decode_batches


@pytest.mark.filterwarnings("ignore::constrain.LowCoverageWarning")
def test_contexts_are_not_leaked(tiny_file, live_contexts):
    llm = constrain.load(tiny_file, n_ctx=256, n_threads=1)
    for batch_size in (4, 32, 2, 64):
        list(constrain.generate_many(llm, WORD_CONSTRAINT, ["a", "b"], batch_size=batch_size))
        constrain.classify(llm, ["yes", "no"], "a")
        constrain.generate(llm, WORD_CONSTRAINT, "a", draft=constrain.DraftModel(llm))
    assert len(live_contexts) == 2
    llm.close()
    assert not live_contexts


def test_unreferenced_model_is_freed(tiny_file, live_contexts):
    llm = constrain.load(tiny_file, n_ctx=256, n_threads=1)
    with constrain.activate(llm, WORD_CONSTRAINT):
        llm("a", **GREEDY_OPTIONS)
    list(constrain.generate_many(llm, WORD_CONSTRAINT, ["a", "b"]))
    reference = weakref.ref(llm)
    del llm
    gc.collect()
    assert reference() is None and not live_contexts


def complete_in_activation(llm, constraint, **options):
    with constrain.activate(llm, constraint):
        return llm("a", max_tokens=200, **options)


LAZY_CALLS = {
    "stream": lambda llm: constrain.stream(llm, WORD_CONSTRAINT, "a"),
    "generate_many": lambda llm: constrain.generate_many(
        llm, WORD_CONSTRAINT, ["abc"] * 3, batch_size=1
    ),
    "extract": lambda llm: constrain.extract(llm, {"type": "boolean"}, ["a"] * 3, batch_size=1),
    "activation": lambda llm: complete_in_activation(llm, WORD_CONSTRAINT, stream=True),
    "unconstrained": lambda llm: complete_in_activation(
        llm, None, stream=True, logit_bias={300: 99}
    ),
}


@pytest.mark.parametrize("consumed_item_count", [0, 1])
@pytest.mark.parametrize("call_name", LAZY_CALLS)
def test_lazy_result_raises_after_close(tiny_llama, call_name, consumed_item_count):
    results = LAZY_CALLS[call_name](tiny_llama)
    for _ in range(consumed_item_count):
        next(results)
    tiny_llama.close()
    with pytest.raises(constrain.UnsupportedModel, match="closed"):
        list(results)


@pytest.mark.parametrize("was_used", [False, True])
def test_call_on_closed_model_raises(tiny_llama, was_used):
    if was_used:
        constrain.generate(tiny_llama, WORD_CONSTRAINT, "a")
    tiny_llama.close()
    with pytest.raises(constrain.UnsupportedModel, match="closed"):
        constrain.generate(tiny_llama, WORD_CONSTRAINT, "a")
    with pytest.raises(constrain.UnsupportedModel, match="closed"):
        complete_in_activation(tiny_llama, None)


def test_close_from_logits_processor_raises(tiny_llama):
    def close_model(input_ids, logits):
        tiny_llama.close()
        return logits

    with pytest.raises(constrain.UnsupportedModel, match="closed"):
        complete_in_activation(tiny_llama, WORD_CONSTRAINT, logits_processor=[close_model])


@pytest.mark.parametrize("delay_seconds", [0, 0.002, 0.01, 0.05, 0.2])
def test_close_from_another_thread_fails_all_pending_calls(tiny_file, live_contexts, delay_seconds):
    llm = constrain.load(tiny_file, n_ctx=512, n_threads=1)
    calls = [
        *(lambda call=call: list(call(llm)) for call in LAZY_CALLS.values()),
        lambda: asyncio.run(constrain.agenerate(llm, WORD_CONSTRAINT, "a")),
        lambda: complete_in_activation(
            llm, WORD_CONSTRAINT, logits_processor=[lambda _, logits: logits]
        ),
    ]

    def call_until_closed(call):
        with pytest.raises(constrain.UnsupportedModel, match="closed"):
            while True:
                call()

    with ThreadPoolExecutor(len(calls) + 2) as pool:
        call_results = pool.map(call_until_closed, calls)
        time.sleep(delay_seconds)
        # Until the first call intercepts `close`, two concurrent closes race in llama-cpp-python.
        for close_future in [
            pool.submit(llm.close) for _ in range(2 if delay_seconds > 0.01 else 1)
        ]:
            close_future.result()
        list(call_results)
    assert not live_contexts


def test_llama_missing_private_attribute_is_rejected(tiny_llama):
    del tiny_llama._requires_eval
    with pytest.raises(constrain.UnsupportedModel, match=r"_requires_eval.*too old or too new"):
        constrain.generate(tiny_llama, WORD_CONSTRAINT, "a")
