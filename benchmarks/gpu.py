"""Measures GPU throughput, forward passes per record, and the fraction of time outside them.

    python benchmarks/gpu.py [--llama-server PROGRAM] [--backends llama.cpp transformers]

The script trains its own model, so it downloads nothing. On a CPU, reduce the model's size:
--layers 1 --width 128 --vocabulary 2000.
"""

import argparse
import contextlib
import functools
import itertools
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import llama_cpp
import torch

import constrain
import llama_server
import peers
from synthetic_model import SCHEMA, create_example, save_trained_model

MAX_TOKENS = 120
TEMPERATURES = {"greedy": 0, "sampled": 0.8}
SERVER_CONTEXT_PER_SLOT = 256
"""In tokens."""


class ForwardPassTimer:
    """The count and total duration of forward passes, including device synchronization."""

    seconds = 0.0
    pass_count = 0

    def wrap_function(self, function, synchronize):
        def call_with_timing(*args, **kwargs):
            start_time = time.perf_counter()
            result = function(*args, **kwargs)
            synchronize(*args)
            self.seconds += time.perf_counter() - start_time
            self.pass_count += 1
            return result

        return call_with_timing


def run_constrain(llm, constraint, prompts, concurrency, temperature):
    options = {"temperature": temperature, "max_tokens": MAX_TOKENS, "on_spoiled": "keep"}
    if concurrency > 1:
        return list(
            constrain.generate_many(llm, constraint, prompts, batch_size=concurrency, **options)
        )
    generations = []
    for prompt in prompts:
        try:
            generations.append(constrain.generate(llm, constraint, prompt, **options))
        except constrain.OutOfTokens as error:
            generations.append(error.generation)
    return generations


def run_llguidance_on_llama_cpp(llm, create_processor, prompts, concurrency, temperature):
    """Run `prompts` sequentially at any `concurrency`, because a `Llama` has no batch API."""
    for prompt in prompts:
        processors = llama_cpp.LogitsProcessorList([create_processor()])
        llm(prompt, max_tokens=MAX_TOKENS, temperature=temperature, logits_processor=processors)


def run_llguidance_on_transformers(pipeline, engine, prompts, concurrency, temperature):
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    tokenizer = pipeline.tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    for start in range(0, len(prompts), concurrency):
        batch = prompts[start : start + concurrency]
        inputs = tokenizer(batch, return_tensors="pt", padding=True, padding_side="left")
        pipeline.model.generate(
            **inputs.to(pipeline.device),
            max_new_tokens=MAX_TOKENS,
            logits_processor=[engine.create_processor(len(batch))],
            **sampling,
        )


def run_on_server(url, prompts, concurrency, temperature):
    def request_completion(prompt):
        body = {"json_schema": SCHEMA, "max_tokens": MAX_TOKENS, "temperature": temperature}
        return llama_server.request_first_choice(f"{url}/v1/completions", body | {"prompt": prompt})

    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(request_completion, prompts))


@contextlib.contextmanager
def set_up_llama_cpp(model_directory, timer, args):
    """Yield the model on llama.cpp, instrumented by `timer`, and its baseline runners by name."""
    llm = constrain.load(f"{model_directory}:Q4_0")
    timed_decode = timer.wrap_function(
        llama_cpp.llama_decode, lambda ctx, _: llama_cpp.llama_synchronize(ctx)
    )
    create_processor = peers.LlguidanceEngine(
        llm, **peers.LLGUIDANCE_WHITESPACE_OPTIONS
    ).create_processor_factory(SCHEMA)
    baseline_runners = {
        "llguidance": functools.partial(run_llguidance_on_llama_cpp, llm, create_processor)
    }
    with contextlib.ExitStack() as stack:
        # llama-cpp-python and constrain look the function up in different modules.
        for module in (llama_cpp, llama_cpp.llama_cpp):
            stack.enter_context(mock.patch.object(module, "llama_decode", timed_decode))
        if args.llama_server:
            slot_count = max(args.callers)
            command = [args.llama_server, "-m", llm.model_path, "-ngl", 999, "-np", slot_count]
            url = stack.enter_context(
                llama_server.run_server([*command, "-c", slot_count * SERVER_CONTEXT_PER_SLOT])
            )
            baseline_runners["llama-server"] = functools.partial(run_on_server, url)
        print("llama.cpp on the", "GPU" if llama_cpp.llama_supports_gpu_offload() else "CPU")
        yield llm, baseline_runners


@contextlib.contextmanager
def set_up_transformers(model_directory, timer, args):
    """Yield the model as a pipeline, instrumented by `timer`, and its baseline runners by name."""
    has_gpu = torch.cuda.is_available()
    device_options = {"device": "cuda", "dtype": "bfloat16"} if has_gpu else {"dtype": "float32"}
    pipeline = constrain.load(model_directory, backend="transformers", **device_options)
    model = pipeline.model
    synchronize = (lambda *_: torch.cuda.synchronize()) if has_gpu else (lambda *_: None)
    model.forward = functools.wraps(model.forward)(timer.wrap_function(model.forward, synchronize))
    engine = peers.TorchLlguidanceEngine(pipeline, SCHEMA, **peers.LLGUIDANCE_WHITESPACE_OPTIONS)
    print("transformers on the", "GPU" if has_gpu else "CPU")
    yield (
        pipeline,
        {"llguidance": functools.partial(run_llguidance_on_transformers, pipeline, engine)},
    )


BACKENDS = {"llama.cpp": set_up_llama_cpp, "transformers": set_up_transformers}


def measure_throughput(runner, concurrency, temperature, record_count, timer):
    """Warm up `runner`, time it on at least `record_count` prompts, and return a summary line."""
    rng = random.Random(0)
    prompts = [create_example(rng)[0] for _ in range(concurrency + max(record_count, concurrency))]
    runner(prompts[:concurrency], concurrency, temperature)
    del prompts[:concurrency]
    timer.seconds = 0.0
    timer.pass_count = 0
    start_time = time.perf_counter()
    generations = runner(prompts, concurrency, temperature)
    seconds = time.perf_counter() - start_time
    summary_parts = [f"{len(prompts) / seconds:7.1f} records per second"]
    if timer.pass_count:
        summary_parts.append(f"{timer.pass_count / len(prompts):5.1f} passes per record")
        summary_parts.append(f"{1 - timer.seconds / seconds:4.0%} of the time outside them")
    if generations:
        summary_parts.append(
            f"{sum(bool(generation.overruled) for generation in generations)} "
            f"of {len(generations)} overruled"
        )
        summary_parts.append(f"{sum(bool(generation.error) for generation in generations)} failed")
    return ", ".join(summary_parts)


def benchmark_backend(set_up_backend, model_directory, args):
    timer = ForwardPassTimer()
    with set_up_backend(model_directory, timer, args) as (llm, baseline_runners):
        runners = {
            "constrain": functools.partial(run_constrain, llm, SCHEMA),
            "no constraint": functools.partial(run_constrain, llm, None),
            **baseline_runners,
        }
        for concurrency, sampling, name in itertools.product(args.callers, TEMPERATURES, runners):
            summary = measure_throughput(
                runners[name], concurrency, TEMPERATURES[sampling], args.records, timer
            )
            print(f"{concurrency:2} concurrent, {sampling:7}  {name:13} {summary}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    add("--llama-server", type=Path, metavar="PROGRAM")
    add("--callers", type=int, nargs="+", default=[1, 16, 64])
    add("--records", type=int, default=16, help="records per run; raised to one per caller")
    add("--layers", type=int, default=16)
    add("--width", type=int, default=2048)
    add("--vocabulary", type=int, default=128_256)
    add("--seconds", type=float, default=60, help="training time")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as model_directory,
        tempfile.TemporaryDirectory() as cache_directory,
    ):
        os.environ["CONSTRAIN_CACHE"] = cache_directory
        save_trained_model(model_directory, args.layers, args.width, args.vocabulary, args.seconds)
        for name in args.backends:
            benchmark_backend(BACKENDS[name], model_directory, args)


if __name__ == "__main__":
    main()
