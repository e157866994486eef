"""Loading of models and draft models. A backend is imported on first use."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from constrain.api.options import LoadOptions
from constrain.backends import registry
from constrain.backends.drivers import settings_registry
from constrain.backends.protocols import LLM
from constrain.decoding.options import parse_options, validate_batch_size
from constrain.decoding.speculative.proposers import Draft
from constrain.errors import InvalidOption, UnsupportedModel, import_optional_module
from constrain.matchers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llama_cpp import Llama
    from transformers import TextGenerationPipeline

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"
"""The model that `load` uses by default."""
EXTRACTION_MODEL = "HuggingFaceTB/SmolLM3-3B:Q4_0"
"""The default of `constrain extract`, which is slower and more accurate than `DEFAULT_MODEL`."""

type ModelNameOrPath = str | os.PathLike[str]


def _import_llama_cpp_loader() -> Any:
    return import_optional_module("constrain.backends.llama_cpp.loading", "llama-cpp")


@overload
def load(
    model: ModelNameOrPath | None = None,
    *,
    backend: Literal["llama.cpp"] = "llama.cpp",
    **options: Unpack[LoadOptions],
) -> Llama: ...
@overload
def load(
    model: ModelNameOrPath | None = None, *, backend: Literal["transformers"], **options: Any
) -> TextGenerationPipeline: ...
@overload
def load(
    model: ModelNameOrPath | None = None, *, backend: Literal["mlx"], **options: Any
) -> tuple[Any, Any]: ...
def load(
    model: ModelNameOrPath | None = None,
    *,
    backend: Literal["llama.cpp", "transformers", "mlx"] = "llama.cpp",
    **options: Any,
) -> Any:
    """Load a `llama_cpp.Llama`, a transformers pipeline, or an mlx-lm model and tokenizer.

    The result is the backend's regular object, not a wrapper.

    Args:
        model: A GGUF file, a directory, or a Hugging Face repository as `org/repo`, optionally
            followed by `:QUANT` or `:file.gguf`.
        backend: The library that runs the model.
        options: Passed to the backend under its parameter names. See `LoadOptions`.
    """
    name = DEFAULT_MODEL.partition(":")[0] if model is None else os.fspath(model)
    if backend == "mlx":
        return import_optional_module("constrain.backends.mlx.host", "mlx").load_mlx_model(
            name, options
        )
    if backend == "transformers":
        return import_optional_module(
            "constrain.backends.transformers.loading", "transformers"
        ).load_pipeline(name, options)
    if backend != "llama.cpp":
        raise InvalidOption(
            f"backend must be 'llama.cpp', 'transformers' or 'mlx', not {backend!r}"
        )
    return _import_llama_cpp_loader().load_llama(os.fspath(model or DEFAULT_MODEL), options)


def check_options(
    *, load: Mapping[str, Any] | None = None, sampling: Mapping[str, Any] | None = None
) -> None:
    """Validate the options of `load` and `generate_many` without loading a model.

    Raise `InvalidOption` for an item of `load` or `sampling` that is invalid for every model.
    """
    if load:
        _import_llama_cpp_loader().validate_load_options(load)
    sampling_options = dict(sampling or {})
    validate_batch_size(sampling_options.pop("batch_size", 1))
    parse_options(sampling_options)


def model_file(
    model: ModelNameOrPath | None = None,
    *,
    revision: str | None = None,
    filename: str | None = None,
) -> str:
    """Return the path of the local GGUF file for `model`, downloading or converting it if needed.

    The arguments are those of `load`.
    """
    name = os.fspath(model or DEFAULT_MODEL)
    return str(
        import_optional_module("constrain.backends.model_loader.files", "llama-cpp")
        .resolve_gguf(name, revision, filename)
        .path
    )


def model_metadata(
    model: ModelNameOrPath | None = None,
    *,
    revision: str | None = None,
    filename: str | None = None,
) -> dict[str, str]:
    """Return the path and GGUF metadata of `model`, without loading its weights."""
    path = Path(model_file(model, revision=revision, filename=filename))
    metadata: dict[str, str] = _import_llama_cpp_loader().read_gguf_metadata(path)
    return metadata


def get_build_info() -> dict[str, str]:
    """Return the version, devices and GPU support of the installed llama-cpp-python."""
    build_info: dict[str, str] = _import_llama_cpp_loader().get_build_info()
    return build_info


class DraftModel:
    """A smaller model that proposes draft tokens, which the target verifies in one forward pass.

    Both models must have the same vocabulary. `model` is a `Llama`, or a name that is passed to
    `load` with `load_options`. A draft has at most `max_tokens` tokens. After `min_tokens` tokens,
    it stops at the first token whose probability is below `min_confidence`.
    """

    def __init__(
        self,
        model: ModelNameOrPath | Llama,
        *,
        min_tokens: int = 0,
        max_tokens: int = 16,
        min_confidence: float = 0.6,
        **load_options: Unpack[LoadOptions],
    ) -> None:
        if not (0 <= min_tokens <= max_tokens and 0 <= min_confidence <= 1):
            raise InvalidOption(
                "DraftModel requires 0 <= min_tokens <= max_tokens and 0 <= min_confidence <= 1, "
                f"not {min_tokens=}, {max_tokens=} and {min_confidence=}"
            )
        self.min_tokens = min_tokens
        self.max_tokens = max_tokens
        self.min_confidence = min_confidence
        if isinstance(model, str | os.PathLike):
            model = load(model, **load_options)
        elif load_options:
            raise InvalidOption(
                f"{', '.join(load_options)} cannot apply to a model that is already loaded; "
                "pass the model's name or path instead"
            )
        draft_model_module = import_optional_module(
            "constrain.backends.llama_cpp.sessions.draft_model", "llama-cpp"
        )
        if not isinstance(model, draft_model_module.Llama):
            raise UnsupportedModel(
                f"model must be a Llama, a name or a path, not {type(model).__name__}"
            )
        self._proposer = draft_model_module.LlamaDraftProposer(model)

    def check(self, vocabulary: Vocabulary) -> None:
        """Raise if the target's `vocabulary` differs from the draft model's."""
        self._proposer.validate_vocabulary(vocabulary)

    def propose(self, draft: Draft) -> None:
        """Push the draft model's most probable tokens onto `draft`."""
        self._proposer.propose_draft_tokens(
            draft, self.min_tokens, self.max_tokens, self.min_confidence
        )


def set_batch_size(llm: LLM, size: int) -> None:
    """Set how many outputs of different threads or tasks `llm` decodes concurrently.

    The default `size` is 16.
    """
    validate_batch_size(size)
    settings_registry.get_settings(registry.resolve_adapter_layers(llm)[-1].llm).batch_size = size
