"""The `Host` implementation for MLX models."""

from pathlib import Path
from typing import Any, NamedTuple

import mlx_lm
from mlx_lm.tokenizer_utils import TokenizerWrapper

from constrain.backends.mlx import internals
from constrain.backends.mlx.context_size import read_context_size
from constrain.backends.mlx.lazy_arrays import evaluate_model_arrays
from constrain.backends.mlx.session import MlxSession, can_rewind
from constrain.backends.transformers.text_model import TokenizerChatModel
from constrain.backends.transformers.vocabulary import get_tokenizer_vocabulary
from constrain.decoding.options import Options
from constrain.decoding.protocols import LoraScales, Sampler, Session
from constrain.decoding.sampling import DefaultSampler, validate_sampler_options
from constrain.engine.slots import PREFIX_SLOT_COUNT
from constrain.errors import InvalidOption, UnsupportedModel


class MlxModelPair(NamedTuple):
    """The result of `mlx_lm.load`."""

    model: Any
    tokenizer: Any


def load_mlx_model(name: str, options: dict[str, Any]) -> MlxModelPair:
    try:
        pair = MlxModelPair(*mlx_lm.load(name, **options))
    except (OSError, ValueError) as error:
        raise UnsupportedModel(f"cannot load {name}: {str(error).splitlines()[0]}") from error
    if not options.get("lazy"):
        evaluate_model_arrays(pair.model)
    return pair


class MlxHost(TokenizerChatModel):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        if tokenizer is None:
            raise UnsupportedModel("an MLX model requires its tokenizer; pass tokenizer=")
        is_wrapped = isinstance(tokenizer, TokenizerWrapper)
        inner_tokenizer = internals.unwrap_tokenizer(tokenizer) if is_wrapped else tokenizer
        super().__init__(inner_tokenizer)
        self._model = model
        self.vocabulary = get_tokenizer_vocabulary(
            inner_tokenizer, sorted(tokenizer.eos_token_ids) if is_wrapped else ()
        )
        self.name: str = inner_tokenizer.name_or_path
        self.context_size = read_context_size(model, Path(self.name))
        evaluate_model_arrays(model)

    def check(self, options: Options) -> None:
        validate_sampler_options(options)
        if options.draft is not None:
            options.draft.check(self.vocabulary)
            if not can_rewind(self._model):
                raise InvalidOption(
                    f"draft= requires a cache that supports rollback, and the cache of {self.name} "
                    "does not; omit draft="
                )

    def sampler(self, options: Options, seed: int) -> Sampler:
        return DefaultSampler(options, seed)

    def open_session(self, slots: int, lora: LoraScales) -> Session:
        return MlxSession(
            self._model, slots if can_rewind(self._model) else slots + PREFIX_SLOT_COUNT
        )
