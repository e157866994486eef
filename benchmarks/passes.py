"""Measures the latency of a llama.cpp forward pass as a function of its token count.

python benchmarks/passes.py [--model M]
"""

import argparse
import statistics
import time

import constrain
from restaurants import MEDIUM_MODEL

# Approximately the length of a prompt of the restaurant dataset.
CONTEXT_TOKEN_COUNT = 512
TOKEN_COUNTS = (1, 2, 4, 8, 16, 32)
ROUND_COUNT = 15


def measure_latencies(llm):
    """Return the median latency in milliseconds for each of `TOKEN_COUNTS`."""
    tokens = llm.tokenize(b"The Eagle is a coffee shop by the river. " * CONTEXT_TOKEN_COUNT)
    llm.eval(tokens[:CONTEXT_TOKEN_COUNT])
    milliseconds = {token_count: [] for token_count in TOKEN_COUNTS}
    for _ in range(ROUND_COUNT):
        for token_count in TOKEN_COUNTS:
            llm.n_tokens = CONTEXT_TOKEN_COUNT
            start_time = time.perf_counter()
            llm.eval(tokens[CONTEXT_TOKEN_COUNT : CONTEXT_TOKEN_COUNT + token_count])
            milliseconds[token_count].append(1000 * (time.perf_counter() - start_time))
    return [statistics.median(milliseconds[token_count]) for token_count in TOKEN_COUNTS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MEDIUM_MODEL)
    latencies = measure_latencies(constrain.load(parser.parse_args().model))
    for token_count, latency in zip(TOKEN_COUNTS, latencies, strict=True):
        print(f"{token_count:2} tokens: {latency:.0f} ms")
    ms_per_token, ms_per_pass = statistics.linear_regression(TOKEN_COUNTS, latencies)
    print(f"about {ms_per_pass:.0f} ms per forward pass and {ms_per_token:.1f} ms per token")
