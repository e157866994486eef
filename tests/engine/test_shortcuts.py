"""Top-k candidates and mask prefetching produce the same output as full-row decoding."""

import itertools
import zlib

import numpy as np
import pytest

import constrain
from constrain.backends.llama_cpp.sessions.sampling import LlamaSampler
from support import scripted_model
from support.scripted_model import LENIENT_OPTIONS, ScriptedModel

LETTERS = "abcdefghijklmnopqrstuvwxyz"
TRIPLES = ["".join(letters).encode() for letters in itertools.product(LETTERS, repeat=3)]
PIECES = [
    *scripted_model.PIECES,
    *(piece for piece in TRIPLES if piece not in scripted_model.PIECES),
]
RECORD_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{9}$"}, "age": {"enum": [1, 22]}},
    "required": ["name", "age"],
}


class LargeVocabularyModel(ScriptedModel):
    """A model whose vocabulary is large enough to enable the block search for candidates."""

    vocabulary = constrain.Vocabulary(
        PIECES,
        end_tokens=[scripted_model.END_TOKEN_ID],
        special_tokens=scripted_model.SPECIAL_TOKEN_IDS.values(),
    )

    def __init__(self, logit_count):
        super().__init__(self._generate_logits)
        self.logit_count = logit_count

    def _generate_logits(self, tokens):
        rng = np.random.default_rng(zlib.crc32(np.array(tokens, np.int32).tobytes()))
        logits = rng.standard_normal(self.logit_count, np.float32)
        logits[len(PIECES) :] -= 9
        return logits

    def sampler(self, options, seed):
        return LlamaSampler(options, seed, self.logit_count)


@pytest.mark.parametrize("logit_count", [len(PIECES), len(PIECES) + 200])
@pytest.mark.parametrize("top_k", [1, 3, 40])
@pytest.mark.parametrize(
    "constraint", [RECORD_SCHEMA, constrain.regex("[a-z]{12}-[a-m]{6}-[abc]{6}-[0-9]"), None]
)
def test_batched_sampling_matches_full_row_decoding(constraint, top_k, logit_count):
    prompts = [f"Number {number}\n" for number in range(6)]
    options = {"seed": 3, "top_k": top_k, "max_tokens": 40 if constraint else 8, **LENIENT_OPTIONS}
    batched_results = constrain.generate_many(
        LargeVocabularyModel(logit_count), constraint, prompts, **options
    )
    # Logprobs require the full row of logits and the full mask at every token.
    options |= {"logprobs": 0, "jump_forward": False}
    baseline_results = [
        constrain.generate(LargeVocabularyModel(logit_count), constraint, prompt, **options)
        for prompt in prompts
    ]
    assert [result.text for result in batched_results] == [
        result.text for result in baseline_results
    ]
