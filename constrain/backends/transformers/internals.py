"""The only module that accesses the private API of transformers and torch."""

from typing import Any

import torch
import transformers

from constrain.errors import UnsupportedModel
from constrain.utils.annotations import get_signature

LOGITS_PROCESSOR_METHOD = "_get_logits_processor"
"""The only method that receives both the prompt length and the resolved `max_length`."""

_REQUIRED_METHODS = (
    LOGITS_PROCESSOR_METHOD,
    "_get_stopping_criteria",
    "_prepare_position_ids_for_generation",
    "_supports_logits_to_keep",
    "_update_model_kwargs_for_generation",
)


def validate_model(model: Any) -> None:
    """Raise `UnsupportedModel` if a required private method is missing from `model`."""
    missing_names = [name for name in _REQUIRED_METHODS if not hasattr(model, name)]
    if missing_names:
        raise UnsupportedModel(
            f"this model has no {', '.join(missing_names)}, which constrain requires; "
            f"transformers {transformers.__version__} may be too old or too new"
        )


def get_library_path() -> str:
    """Return the path of torch's native library, which links its OpenMP runtime."""
    return str(torch._C.__file__)


def unwrap_compiled_model(model: Any) -> Any:
    """Return the original model if `model` is the result of `torch.compile`, else None."""
    return getattr(model, "_orig_mod", None)


def get_pad_token_id(config: Any) -> int | None:
    """Return the pad token of a generation `config` that `generate` has resolved."""
    return None if config._pad_token_tensor is None else int(config._pad_token_tensor)


def build_stopping_criteria(model: Any, config: Any, user_criteria: Any, tokenizer: Any) -> Any:
    """Return the stopping criteria that `generate` would use for a resolved `config`."""
    user_criteria = transformers.StoppingCriteriaList(user_criteria or ())
    return model._get_stopping_criteria(
        config, stopping_criteria=user_criteria, tokenizer=tokenizer
    )


def get_tensor_revision(weights: torch.Tensor) -> tuple[object, ...]:
    """Return a value that changes when `weights` is replaced, moved or updated in place."""
    return id(weights), weights.device, None if weights.is_inference() else weights._version


CACHE_KEYWORDS = ("cache", "past_key_values")
"""The current and the legacy name of the cache argument. A model ignores an unknown one."""


def find_cache_keyword(model: Any) -> str | None:
    parameters = get_signature(model.forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), None)


def supports_custom_attention_mask(model: Any, is_allowlisted: bool) -> bool:
    """Return True if `model` passes a 4D attention mask to its attention layers unchanged."""
    implementation = model.config.get_text_config()._attn_implementation
    is_supported = is_allowlisted or bool(model._supports_attention_backend)
    return is_supported and implementation in ("sdpa", "eager")


def supports_logits_to_keep(model: Any) -> bool:
    return bool(model._supports_logits_to_keep())


def build_prefill_inputs(
    model: Any, input_ids: torch.Tensor, extra_inputs: dict[str, Any]
) -> dict[str, Any]:
    """Return the model inputs, other than `input_ids`, that `generate` uses for a prompt."""
    inputs = extra_inputs | {"attention_mask": torch.ones_like(input_ids), "use_cache": True}
    inputs["position_ids"] = model._prepare_position_ids_for_generation(input_ids, inputs)
    return inputs


def build_decode_inputs(model: Any, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return `inputs` updated for the next token, including the cache from `outputs`."""
    next_inputs: dict[str, Any] = model._update_model_kwargs_for_generation(outputs, inputs)
    return next_inputs
