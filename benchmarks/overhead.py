"""Measures the per-step overhead outside the forward pass, with a stub session.

    python benchmarks/overhead.py DIR [--batch-size N] [--records N]

The session returns logits over the Llama 3 vocabulary whose top token follows each restaurant's
labelled answer. The session's time is subtracted. Reading the logits counts as overhead.
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path

import llama_cpp
import numpy as np

import constrain
from constrain.backends.kv_cells import PooledSession
from constrain.backends.llama_cpp.sessions.resources import get_llama_resources
from constrain.backends.llama_cpp.sessions.sampling import LlamaSampler
from restaurants import RestaurantDataset

ROUND_COUNT = 5
LOGIT_MARGIN = 25.0
"""The amount added to the expected token's random logit."""


class StubSession(PooledSession):
    can_rewind = True

    def __init__(self, backend, slots):
        super().__init__(slots, math.inf)
        self.backend = backend
        self.truncate = self._table.truncate_slot
        self.copy = self._table.copy_prefix
        shape = (4 * slots, len(backend.vocabulary))
        self.logits = np.random.default_rng(0).standard_normal(shape, np.float32)
        self.boosted_logits = []

    def release(self):
        pass

    def evaluate(self, feeds):
        start_time = time.perf_counter()
        for row, token in self.boosted_logits:
            row[token] -= LOGIT_MARGIN
        self.boosted_logits = []
        for feed in feeds:
            self._table.append_tokens(feed.slot, feed.tokens)
        rows = [
            [self.compute_logits(feed.slot, position) for position in feed.outputs]
            for feed in feeds
        ]
        self.backend.row_step_count += sum(map(bool, rows))
        self.backend.session_seconds += time.perf_counter() - start_time
        return rows

    def compute_logits(self, slot, position):
        """Return a row of logits that boosts the answer's next token after `position` in `slot`."""
        vocabulary = self.backend.vocabulary
        text = b"".join(
            vocabulary.pieces[token_id] for token_id in self.tokens(slot)[: position + 1]
        )
        prompt_text, _, generated_text = text.rpartition(b"\n")
        remaining_text = self.backend.answers[prompt_text.rpartition(b"\n")[2]][
            len(generated_text) :
        ]
        token = vocabulary.spell(remaining_text)[0] if remaining_text else vocabulary.end_tokens[0]
        row = self.logits[len(self.boosted_logits) % len(self.logits)]
        row[token] += LOGIT_MARGIN
        self.boosted_logits.append((row, token))
        return row


class StubBackend:
    name = "stub"
    context_size = 4096

    def __init__(self, llm):
        self.llm = llm
        self.vocabulary = get_llama_resources(llm).vocabulary
        self.chat_templates = {}
        self.session = None

    def check(self, options):
        pass

    def tokenize(self, text, *, first):
        return self.llm.tokenize(text.encode(), add_bos=first)

    def sampler(self, options, seed):
        return LlamaSampler(options, seed, len(self.vocabulary))

    def open_session(self, slots, lora):
        start_time = time.perf_counter()
        self.session = self.session or StubSession(self, slots)
        self.session_seconds += time.perf_counter() - start_time
        return self.session


class StubAdapter(constrain.Adapter):
    name = "a stub"

    def supports(self, llm):
        return isinstance(llm, StubBackend)

    def vocabulary(self, llm, tokenizer):
        return llm.vocabulary

    def install(self, llm, dispatcher):
        return lambda: None

    def host(self, llm, tokenizer):
        return llm


def measure_overhead(backend, dataset, args, **options):
    """Print the overhead per row and step of `generate_many` with `options`."""
    rows = dataset.rows[: args.records]
    answers = [json.dumps(row["expected"], ensure_ascii=False) for row in rows]
    backend.answers = {b"%d" % index: answer.encode() for index, answer in enumerate(answers)}
    prompts = [backend.tokenize(f"Record\n{index}\n", first=True) for index in range(len(rows))]
    step_microseconds = []
    for _ in range(1 + ROUND_COUNT):
        backend.session_seconds = 0.0
        backend.row_step_count = 0
        start_time = time.perf_counter()
        generations = constrain.generate_many(
            backend, dataset.schema, prompts, batch_size=args.batch_size, max_tokens=200, **options
        )
        if [generation.text for generation in generations] != answers:
            raise SystemExit("the generated texts differ from the expected answers")
        overhead_seconds = time.perf_counter() - start_time - backend.session_seconds
        step_microseconds.append(1e6 * overhead_seconds / backend.row_step_count)
    # Discard the warm-up round.
    del step_microseconds[0]
    print(
        f"{options}: {statistics.median(step_microseconds):.0f} µs per row and step "
        f"({min(step_microseconds):.0f} to {max(step_microseconds):.0f}), "
        f"with {backend.row_step_count / len(rows):.1f} steps per record"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--records", type=int, default=160)
    args = parser.parse_args()
    vocabulary_file = args.directory / "vocab" / "ggml-vocab-llama-bpe.gguf"
    llm = llama_cpp.Llama(str(vocabulary_file), vocab_only=True, verbose=False)
    constrain.register_adapter(StubAdapter())
    backend = StubBackend(llm)
    dataset = RestaurantDataset(args.directory)
    measure_overhead(backend, dataset, args, temperature=0)
    measure_overhead(backend, dataset, args, temperature=0.8)
    measure_overhead(backend, dataset, args, temperature=0, jump_forward=False)


if __name__ == "__main__":
    main()
