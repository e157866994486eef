"""The generation methods that speed.py compares.

For each method NAME, `create_NAME_runner` returns a function from a list of prompts to their texts.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import llama_cpp

import constrain
import llama_server
import peers
from restaurants import render_chat_prompt

GENERATION_OPTIONS = {"max_tokens": 200, "temperature": 0}
CALLER_COUNT = 16
SERVER_CONTEXT_PER_SLOT = 1024
"""In tokens."""


def create_concurrent_runner(generate_text):
    """Return a runner that calls `generate_text` from `CALLER_COUNT` threads."""

    def run_prompts(prompts):
        with ThreadPoolExecutor(CALLER_COUNT) as pool:
            return list(pool.map(generate_text, prompts))

    return run_prompts


def collect_texts(generate_text, prompts):
    """Return the text for each of `prompts`, even if `generate_text` raises `SpoiledValue`.

    The other methods return distorted values, so these must be scored too.
    """
    texts = []
    for prompt in prompts:
        try:
            texts.append(generate_text(prompt))
        except constrain.SpoiledValue as error:
            texts.append(error.generation.text)
    return texts


class LlamaCppMethods:
    def __init__(self, llm, schema, server_stack=None, server_program=None):
        """`server_stack` is an `ExitStack` that terminates the servers that the runners start."""
        self.llm = llm
        self.schema = schema
        self.server_stack = server_stack
        self.server_program = server_program
        self.baseline_answers = {}

    def render_prompt(self, messages):
        return render_chat_prompt(self.llm, messages)

    def complete_prompt(self, prompt, **options):
        return self.llm(prompt, **GENERATION_OPTIONS, **options)["choices"][0]["text"]

    def wrap_processor_factory(self, create_processor):
        """Return a runner that uses a new `create_processor()` result for each prompt."""

        def run_prompts(prompts):
            processor_lists = (llama_cpp.LogitsProcessorList([create_processor()]) for _ in prompts)
            pairs = zip(prompts, processor_lists, strict=True)
            return [
                self.complete_prompt(prompt, logits_processor=processors)
                for prompt, processors in pairs
            ]

        return run_prompts

    def create_llguidance_runner(self):
        return self.wrap_processor_factory(
            peers.LlguidanceEngine(
                self.llm, **peers.LLGUIDANCE_WHITESPACE_OPTIONS
            ).create_processor_factory(self.schema)
        )

    def create_lm_format_enforcer_runner(self):
        # lm-format-enforcer fails on an enum that contains null, so use an equivalent union.
        fields = dict(self.schema["properties"])
        for name, field in fields.items():
            if None in field.get("enum", ()):
                string_schema = {
                    "type": "string",
                    "enum": [value for value in field["enum"] if value],
                }
                fields[name] = {"anyOf": [string_schema, {"type": "null"}]}
        schema = self.schema | {"properties": fields}
        return self.wrap_processor_factory(
            peers.FormatEnforcerEngine(self.llm).create_processor_factory(schema)
        )

    def create_outlines_runner(self):
        return self.wrap_processor_factory(
            peers.OutlinesEngine(self.llm).create_processor_factory(self.schema)
        )

    def create_llama_grammar_runner(self):
        grammar = llama_cpp.LlamaGrammar.from_json_schema(json.dumps(self.schema), verbose=False)
        return lambda prompts: [self.complete_prompt(prompt, grammar=grammar) for prompt in prompts]

    def create_no_constraint_runner(self):
        return lambda prompts: list(map(self.complete_prompt, prompts))

    def create_with_block_runner(self, **activation_options):
        def run_prompts(prompts):
            with constrain.activate(self.llm, self.schema, **activation_options):
                return collect_texts(self.complete_prompt, prompts)

        return run_prompts

    def create_generate_runner(self):
        def generate_text(prompt):
            return constrain.generate(self.llm, self.schema, prompt, **GENERATION_OPTIONS).text

        return lambda prompts: collect_texts(generate_text, prompts)

    def create_generate_many_runner(self):
        return lambda prompts: [
            generation.text
            for generation in constrain.generate_many(
                self.llm, self.schema, prompts, **GENERATION_OPTIONS
            )
        ]

    def create_threads_runner(self):
        sequential_runner = self.create_with_block_runner()
        return create_concurrent_runner(lambda prompt: sequential_runner([prompt])[0])

    def start_server(self, command, **extra_parameters):
        """Start the server `command`, and return a runner that sends it concurrent requests."""
        url = self.server_stack.enter_context(llama_server.run_server(command))

        def request_completion(prompt):
            body = {
                "prompt": prompt,
                "json_schema": self.schema,
                **GENERATION_OPTIONS,
                **extra_parameters,
            }
            return llama_server.request_first_choice(f"{url}/v1/completions", body)["text"]

        return create_concurrent_runner(request_completion)

    def create_llama_server_runner(self):
        command = [self.server_program, "-m", self.llm.model_path, "-t", self.llm.n_threads]
        return self.start_server(
            [*command, "-np", CALLER_COUNT, "-c", CALLER_COUNT * SERVER_CONTEXT_PER_SLOT]
        )

    def create_constrain_serve_runner(self):
        command = [sys.executable, "-m", "constrain", "serve", "--model", self.llm.model_path]
        # An error response would have no text to score.
        return self.start_server(command, on_spoiled="keep")

    def create_prefill_limit_runner(self):
        """Return a runner that measures the upper bound on speed.

        The runner only prefills each prompt and the baseline's answer, with the prefix cached.
        """

        def run_prompts(prompts):
            for prompt in prompts:
                self.llm(prompt + self.baseline_answers[prompt], max_tokens=1, temperature=0)
            return [self.baseline_answers[prompt] for prompt in prompts]

        return run_prompts


class TransformersMethods:
    BATCH_SIZE = 8

    def __init__(self, pipeline, schema):
        self.pipeline = pipeline
        self.schema = schema

    def render_prompt(self, messages):
        return constrain.chat_prompt(self.pipeline, messages)

    def complete_prompt(self, prompt, **options):
        tokenizer = self.pipeline.tokenizer
        inputs = tokenizer(prompt, return_tensors="pt").to(self.pipeline.device)
        output = self.pipeline.model.generate(
            **inputs, do_sample=False, max_new_tokens=GENERATION_OPTIONS["max_tokens"], **options
        )
        return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    def create_llguidance_runner(self):
        engine = peers.TorchLlguidanceEngine(
            self.pipeline, self.schema, **peers.LLGUIDANCE_WHITESPACE_OPTIONS
        )
        return lambda prompts: [
            self.complete_prompt(prompt, logits_processor=[engine.create_processor()])
            for prompt in prompts
        ]

    def create_no_constraint_runner(self):
        return lambda prompts: list(map(self.complete_prompt, prompts))

    def create_with_block_runner(self, **activation_options):
        def run_prompts(prompts):
            with constrain.activate(self.pipeline, self.schema, **activation_options):
                return collect_texts(self.complete_prompt, prompts)

        return run_prompts

    def create_generate_runner(self):
        def generate_text(prompt):
            return constrain.generate(self.pipeline, self.schema, prompt, **GENERATION_OPTIONS).text

        return lambda prompts: collect_texts(generate_text, prompts)

    def create_generate_many_runner(self):
        def run_prompts(prompts):
            generations = constrain.generate_many(
                self.pipeline,
                self.schema,
                prompts,
                batch_size=self.BATCH_SIZE,
                **GENERATION_OPTIONS,
            )
            return [generation.text for generation in generations]

        return run_prompts
