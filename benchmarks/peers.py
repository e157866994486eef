"""Logits processors of the other constrained decoding engines, each used as its authors intend."""

import ctypes
import json

import llama_cpp
import llguidance
import llguidance.llamacpp
import llguidance.numpy
import lmformatenforcer
import numpy as np
from lmformatenforcer.integrations import llamacpp as lmfe_llamacpp

LLGUIDANCE_WHITESPACE_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
}
"""The llguidance options that produce the same JSON whitespace as constrain."""


def get_end_tokens(llm):
    return [
        token
        for token in range(llm.n_vocab())
        if llama_cpp.llama_vocab_is_eog(llm._model.vocab, token)
    ]


def get_token_pieces(llm):
    buffer, vocab = ctypes.create_string_buffer(4096), llm._model.vocab
    sizes = (
        llama_cpp.llama_token_to_piece(vocab, token, buffer, 4096, 0, False)
        for token in range(llm.n_vocab())
    )
    return [ctypes.string_at(buffer, size) for size in sizes]


class LlguidanceEngine:
    """The baseline: only llguidance's schema compiler, matcher and mask application."""

    def __init__(self, llm, **options):
        self.options = options
        self.tokenizer = llguidance.llamacpp.lltokenizer_from_vocab(llm._model.vocab)
        self.bitmask = llguidance.numpy.allocate_token_bitmask(1, llm.n_vocab())

    def create_processor_factory(self, schema, max_tokens=None):
        object_schema = (
            {True: {}, False: {"not": {}}}[schema] if isinstance(schema, bool) else schema
        )
        grammar = llguidance.LLMatcher.grammar_from_json_schema(
            object_schema, overrides=self.options
        )
        initial_matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        if initial_matcher.is_error():
            raise ValueError(initial_matcher.get_error())
        return lambda: self.create_processor(initial_matcher.deep_copy())

    def create_processor(self, matcher):
        has_started = False

        def process_logits(input_ids, logits):
            nonlocal has_started
            if has_started:
                matcher.consume_token(int(input_ids[-1]))
            has_started = True
            llguidance.numpy.fill_next_token_bitmask(matcher, self.bitmask)
            llguidance.numpy.apply_token_bitmask_inplace(logits, self.bitmask)
            return np.full_like(logits, -np.inf) if matcher.is_error() else logits

        return process_logits


class TorchLlguidanceEngine:
    """The llguidance baseline for batched transformers calls, with masking on the device."""

    def __init__(self, pipeline, schema, **options):
        import llguidance.hf

        vocabulary_size = pipeline.model.config.vocab_size
        self.tokenizer = llguidance.hf.from_tokenizer(pipeline.tokenizer, n_vocab=vocabulary_size)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=options)
        self.initial_matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)

    def create_processor(self, row_count=1):
        import llguidance.torch

        matchers = [self.initial_matcher.deep_copy() for _ in range(row_count)]
        bitmask = llguidance.torch.allocate_token_bitmask(row_count, self.tokenizer.vocab_size)
        has_started = False

        def process_logits(input_ids, logits):
            nonlocal has_started
            for row, token in enumerate(input_ids[:, -1].tolist()):
                if has_started and not matchers[row].is_stopped():
                    matchers[row].consume_token(token)
                llguidance.torch.fill_next_token_bitmask(matchers[row], bitmask, row)
            has_started = True
            llguidance.torch.apply_token_bitmask_inplace(logits, bitmask.to(logits.device))
            return logits

        return process_logits


class FormatEnforcerEngine:
    def __init__(self, llm):
        self.tokenizer_data = lmfe_llamacpp.build_token_enforcer_tokenizer_data(llm)

    def create_processor_factory(self, schema, max_tokens=None):
        # Raise for an unsupported schema now, as the other engines do.
        lmformatenforcer.JsonSchemaParser(schema)
        return lambda: lmfe_llamacpp.build_llamacpp_logits_processor(
            self.tokenizer_data, lmformatenforcer.JsonSchemaParser(schema)
        )


class OutlinesEngine:
    """Outlines with outlines_core, its default backend for JSON."""

    def __init__(self, llm):
        import outlines
        from outlines.backends.outlines_core import OutlinesCoreBackend

        self.backend = OutlinesCoreBackend(outlines.from_llamacpp(llm))

    def create_processor_factory(self, schema):
        processor = self.backend.get_json_schema_logits_processor(json.dumps(schema))

        def reset_processor():
            processor.reset()
            return processor

        return reset_processor
