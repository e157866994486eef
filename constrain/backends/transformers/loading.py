"""Loading of transformers pipelines."""

import logging
import re
from pathlib import Path
from typing import Any

import torch  # noqa: F401 - transformers imports without it, and then fails obscurely.
import transformers
from transformers.models.auto import modeling_auto

from constrain.errors import UnsupportedModel

_logger = logging.getLogger("constrain")


def _infer_pipeline_task(model: str, options: dict[str, Any]) -> str:
    """Return the task for `model`. A vision model with a text-only variant loads that variant."""
    hub_options = {key: options[key] for key in ("revision", "token") if key in options}
    config, _ = transformers.PreTrainedConfig.get_config_dict(model, **hub_options)
    model_type = config.get("model_type")
    has_text_variant = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    supports_images = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return "image-text-to-text" if supports_images and not has_text_variant else "text-generation"


def load_pipeline(model: str, options: dict[str, Any]) -> Any:
    if not Path(model).exists() and re.search(r":\w+$", model):
        raise UnsupportedModel(
            f"{model} has a GGUF quantization suffix; remove it for backend='transformers'"
        )
    _logger.info("loading %s with transformers", model)
    try:
        task: Any = options.pop("task", None) or _infer_pipeline_task(model, options)
        return transformers.pipeline(task, model=model, **options)
    except (OSError, ValueError) as error:
        raise UnsupportedModel(f"cannot load {model}: {str(error).splitlines()[0]}") from error
