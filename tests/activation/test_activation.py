"""`activate` and `constrained`, tested with a real `Llama`."""

import asyncio
import contextlib
import gc
import inspect
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import constrain
from support.hookable_model import HookableModel
from support.scripted_model import NO_ANSWER_RESOLUTION

PROMPT = "The capital of France is"
DIGITS, YES_NO = constrain.regex("[0-9]{3}"), constrain.choice(["YES", "NO"])


def complete_prompt(llama, **options):
    return llama(PROMPT, **{"max_tokens": 4, "temperature": 0, **options})["choices"][0]["text"]


def join_chunks(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


@pytest.fixture(scope="module")
def unconstrained_text(llama):
    text = complete_prompt(llama)
    assert text.startswith(" Paris")
    return text


def test_nested_activation_restores_outer_constraint(llama, unconstrained_text):
    with constrain.activate(llama, DIGITS, **NO_ANSWER_RESOLUTION) as outer:
        with constrain.activate(llama, YES_NO, **NO_ANSWER_RESOLUTION) as inner:
            assert complete_prompt(llama) in ("YES", "NO")
            with constrain.activate(llama, None):
                assert complete_prompt(llama) == unconstrained_text
        assert complete_prompt(llama).isdigit()
    assert complete_prompt(llama) == unconstrained_text
    assert (len(outer.results), len(inner.results)) == (1, 1)


def test_hooks_are_removed_after_exception():
    llm = HookableModel()
    with pytest.raises(KeyError), constrain.activate(llm, DIGITS, **NO_ANSWER_RESOLUTION):
        assert llm.is_hooked
        raise KeyError
    assert vars(llm) == {}


def test_user_method_override_is_preserved(llama):
    llama.embed = user_embed = lambda text: [text]
    try:
        with constrain.activate(llama, DIGITS, **NO_ANSWER_RESOLUTION):
            assert llama.embed("a") == ["a"]
        assert llama.embed is user_embed
    finally:
        del llama.embed


def test_constrained_wraps_functions_coroutines_and_generators(llama, unconstrained_text):
    decorate = constrain.constrained(llama, DIGITS, **NO_ANSWER_RESOLUTION)

    @decorate
    def call_sync():
        return complete_prompt(llama)

    @decorate
    async def call_async():
        await asyncio.sleep(0)
        return complete_prompt(llama)

    @decorate
    def iterate_sync():
        yield complete_prompt(llama)
        yield complete_prompt(llama)

    @decorate
    async def iterate_async():
        yield complete_prompt(llama)

    async def collect_async():
        return [(text, complete_prompt(llama)) async for text in iterate_async()]

    assert inspect.iscoroutinefunction(call_async) and inspect.isgeneratorfunction(iterate_sync)
    assert inspect.isasyncgenfunction(iterate_async) and call_sync.__name__ == "call_sync"
    assert call_sync().isdigit() and asyncio.run(call_async()).isdigit()
    for inner_text, consumer_text in [
        (text, complete_prompt(llama)) for text in iterate_sync()
    ] + asyncio.run(collect_async()):
        assert inner_text.isdigit() and consumer_text == unconstrained_text


@pytest.mark.slow
def test_threads_and_tasks_share_one_model(tiny_file):
    llama = constrain.load(tiny_file, n_ctx=512)
    unconstrained_text = complete_prompt(llama, max_tokens=1)

    def create_activation(worker_index):
        if worker_index % 4 == 0:
            return contextlib.nullcontext()
        return constrain.activate(llama, constrain.regex(f"{worker_index}:[ab]"), on_spoiled="keep")

    def is_output_correct(worker_index, call_index):
        options = {
            "max_tokens": 8 if worker_index % 4 else 1,
            "temperature": 0,
            "stream": call_index % 5 == 0,
        }
        reply = llama(PROMPT, **options)
        text = join_chunks(reply if options["stream"] else [reply])
        return (
            bool(re.fullmatch(f"{worker_index}:[ab]", text))
            if worker_index % 4
            else text == unconstrained_text
        )

    def run_in_thread(worker_index):
        with create_activation(worker_index):
            return [is_output_correct(worker_index, call_index) for call_index in range(25)]

    async def run_in_task(worker_index):
        with create_activation(worker_index):
            await asyncio.sleep(0)
            worker_result = await asyncio.to_thread(is_output_correct, worker_index, 1)
            return [worker_result] + [
                await check_after_yield(worker_index, call_index) for call_index in range(5)
            ]

    async def check_after_yield(worker_index, call_index):
        await asyncio.sleep(0)
        return is_output_correct(worker_index, call_index)

    async def run_tasks():
        return await asyncio.gather(*map(run_in_task, range(8, 58)))

    def run_500_calls():
        with constrain.shared(llama), ThreadPoolExecutor(8) as pool:
            thread_results = pool.map(run_in_thread, range(8))
            results = [
                result for group in (*asyncio.run(run_tasks()), *thread_results) for result in group
            ]
        assert results == [True] * 500
        gc.collect()

    run_500_calls()
    object_count = len(gc.get_objects())
    run_500_calls()
    assert len(gc.get_objects()) < object_count + 500


def test_activation_does_not_affect_call_in_progress(llama, unconstrained_text):
    has_started = threading.Event()

    def signal_start(input_ids, logits):
        has_started.set()
        return logits

    with ThreadPoolExecutor(1) as pool:
        pending_call = pool.submit(complete_prompt, llama, logits_processor=[signal_start])
        has_started.wait()
        with constrain.activate(llama, DIGITS, on_spoiled="keep", **NO_ANSWER_RESOLUTION):
            assert llama("1, 2,", temperature=0)["choices"][0]["text"].isdigit()
        assert pending_call.result() == unconstrained_text


def test_stream_retains_constraint_after_activation_ends(llama, unconstrained_text):
    with constrain.activate(llama, DIGITS, **NO_ANSWER_RESOLUTION) as activation:
        chunks = llama(PROMPT, stream=True)
    assert complete_prompt(llama) == unconstrained_text
    assert join_chunks(chunks) == activation.results[0].text


def test_task_retains_constraint_after_activation_ends(llama):
    async def complete_async():
        await asyncio.sleep(0)
        return complete_prompt(llama)

    async def run_task():
        with constrain.activate(llama, DIGITS, **NO_ANSWER_RESOLUTION):
            task = asyncio.create_task(complete_async())
        return await task

    assert asyncio.run(run_task()).isdigit()


def test_call_during_suspended_stream_corrupts_neither_output(llama, unconstrained_text):
    with constrain.activate(llama, constrain.regex("[a-z ]{30}")):
        expected_text = complete_prompt(llama, max_tokens=40)
        chunks = llama(PROMPT, stream=True, max_tokens=40, temperature=0)
    first_chunk = next(chunks)
    assert complete_prompt(llama) == unconstrained_text
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(complete_prompt, llama).result() == unconstrained_text
    assert join_chunks([first_chunk, *chunks]) == expected_text


def test_abandoned_stream_releases_model(llama, unconstrained_text):
    with constrain.activate(llama, constrain.regex("[a-z ]{30}")):
        chunks = llama(PROMPT, stream=True, max_tokens=40)
    next(chunks)
    del chunks
    assert complete_prompt(llama) == unconstrained_text


def test_unsupported_model_error_lists_supported_types():
    with (
        pytest.raises(constrain.UnsupportedModel, match=r"Llama.*transformers.*LlamaCPP"),
        constrain.activate(object(), DIGITS),
    ):
        pass


def test_third_party_adapter_applies_constraint():
    vocabulary = constrain.Vocabulary([b"a", b"b", b"<end>"], end_tokens=[2])

    class ToyModel:
        def generate_text(self, mask_logits=lambda logits: logits, accept_token=lambda token: None):
            text = ""
            while len(text) < 5 and (token := mask_logits(np.float32([2, 1, 0])).argmax()) != 2:
                accept_token(int(token))
                text += "ab"[token]
            return text

    class ToyModelAdapter(constrain.Adapter):
        name = "Toy"

        def supports(self, llm):
            return isinstance(llm, ToyModel)

        def vocabulary(self, llm, tokenizer):
            return vocabulary

        def install(self, llm, dispatcher):
            def generate_text():
                if (activation := dispatcher.current()) is None:
                    return ToyModel.generate_text(llm)
                cursor = activation.cursor(max_tokens=5)
                text = ToyModel.generate_text(llm, cursor.restrict, cursor.advance)
                activation.results.append(cursor.result())
                return text

            llm.generate_text = generate_text
            return lambda: delattr(llm, "generate_text")

    constrain.register_adapter(ToyModelAdapter())
    toy = ToyModel()
    with constrain.activate(toy, constrain.regex("ba?b")) as activation:
        assert toy.generate_text() == "bab" == activation.results[0].value
    assert toy.generate_text() == "aaaaa"


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_import_does_not_load_backends():
    loaded_modules = json.loads(
        run_python("import constrain, json, sys; print(json.dumps(list(sys.modules)))").stdout
    )
    assert not {"llama_cpp", "torch", "transformers", "llama_index", "pyspark"} & set(
        loaded_modules
    )


@pytest.mark.parametrize(
    ("module", "code", "extra"),
    [
        ("llama_cpp", "constrain.load('a.gguf')", "llama-cpp"),
        ("torch", "constrain.load('a', backend='transformers')", "transformers"),
        ("llama_index", "from constrain_llama_index import structured", "llama-index-core"),
        ("pyspark", "import constrain_spark", "spark"),
    ],
)
@pytest.mark.slow
def test_missing_dependency_error_names_extra(module, code, extra):
    process = run_python(f"import sys; sys.modules['{module}'] = None; import constrain; {code}")
    assert f"the '{extra}' extra" in process.stderr.splitlines()[-1]
