"""llama.cpp's native samplers, applied to the tokens that the mask allows."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import llama_cpp
import numpy as np

from constrain.decoding.options import Options
from constrain.matchers.vocabulary import LogitsArray

_TOKEN_DATA_DTYPE = np.dtype([("id", np.intc), ("logit", np.single), ("p", np.single)], align=True)
_MIROSTAT_CANDIDATE_COUNT = 100


def _create_sampler_stages(options: Options, seed: int, vocabulary_size: int) -> Iterator[Any]:
    """Yield the native samplers for `options`, in chain order."""
    min_keep = options.min_keep
    stage_factories = {
        "penalties": lambda: llama_cpp.llama_sampler_init_penalties(
            vocabulary_size,
            options.repeat_last_n,
            options.repeat_penalty,
            options.frequency_penalty,
            options.presence_penalty,
        ),
        "top_k": lambda: llama_cpp.llama_sampler_init_top_k(options.top_k),
        "typical_p": lambda: llama_cpp.llama_sampler_init_typical(options.typical_p, min_keep),
        "top_p": lambda: llama_cpp.llama_sampler_init_top_p(options.top_p, min_keep),
        "min_p": lambda: llama_cpp.llama_sampler_init_min_p(options.min_p, min_keep),
        "temperature": lambda: llama_cpp.llama_sampler_init_temp_ext(
            options.temperature, options.dynatemp_range, options.dynatemp_exponent
        ),
    }
    use_truncation = options.temperature > 0 and not options.mirostat_mode
    yield from (
        stage_factories[name]()
        for name in options.samplers
        if use_truncation or name == "penalties"
    )
    tau = options.mirostat_tau
    eta = options.mirostat_eta
    if options.temperature == 0:
        yield llama_cpp.llama_sampler_init_greedy()
    elif options.mirostat_mode == 1:
        yield llama_cpp.llama_sampler_init_mirostat(
            vocabulary_size, seed, tau, eta, _MIROSTAT_CANDIDATE_COUNT
        )
    elif options.mirostat_mode == 2:
        yield llama_cpp.llama_sampler_init_mirostat_v2(seed, tau, eta)
    else:
        yield llama_cpp.llama_sampler_init_dist(seed)


class LlamaSampler:
    """A `Sampler` backed by a llama.cpp sampler chain."""

    def __init__(self, options: Options, seed: int, vocabulary_size: int) -> None:
        self._is_greedy = options.temperature == 0 and not options.has_penalties
        self._chain = llama_cpp.llama_sampler_chain_init(
            llama_cpp.llama_sampler_chain_default_params()
        )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)
        for stage in _create_sampler_stages(options, seed, vocabulary_size):
            llama_cpp.llama_sampler_chain_add(self._chain, stage)

    def pick(self, scores: LogitsArray) -> int:
        if self._is_greedy:
            return int(scores.argmax())
        allowed_tokens = np.flatnonzero(scores > -np.inf)
        # A forced token consumes no random number, so jump-forward preserves seeded outputs.
        if len(allowed_tokens) <= 1:
            return int(scores.argmax())
        candidates = np.zeros(len(allowed_tokens), _TOKEN_DATA_DTYPE)
        candidates["id"] = allowed_tokens
        candidates["logit"] = np.minimum(scores[allowed_tokens], 1e30)
        data_pointer = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        token_array = llama_cpp.llama_token_data_array(data_pointer, len(allowed_tokens), -1, False)
        llama_cpp.llama_sampler_apply(self._chain, ctypes.byref(token_array))
        return int(token_array.data[token_array.selected].id)

    def accept(self, token: int) -> None:
        if not self._is_greedy:
            llama_cpp.llama_sampler_accept(self._chain, token)
