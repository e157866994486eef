"""Sequences of dependent generations, for applications such as extraction.

A job is a generator. It generates with `yield from model.generate(...)`, inspects the result, and
may send further requests. `JobModel.run_jobs` runs many jobs as one batch.
"""

from collections.abc import Mapping
from typing import Any

from constrain.api.jobs.base import JobModel
from constrain.api.jobs.local import LocalJobModel
from constrain.api.jobs.remote import RemoteJobModel
from constrain.backends import registry
from constrain.engine.job_runner import Job

__all__ = ["Job", "JobModel", "create_job_model", "get_remote_model_name", "unwrap_model"]


def create_job_model(
    llm: object, options: Mapping[str, Any], default_options: Mapping[str, Any]
) -> JobModel:
    """Return the local or remote `JobModel` for `llm`.

    The caller's `options` override `default_options`, which are dropped if a server rejects them.
    """
    is_remote = registry.resolve_adapter_layers(llm, options.get("tokenizer"))[-1].is_remote
    if is_remote:
        return RemoteJobModel(llm, options, default_options)
    return LocalJobModel(llm, {**default_options, **options})


def unwrap_model(llm: object) -> Any:
    """Return the innermost model that `llm` wraps, or `llm` if it is not a wrapper."""
    return registry.resolve_adapter_layers(llm)[-1].llm


def get_remote_model_name(llm: object, model: str | None) -> str | None:
    """Return the name of the server's model, or None if `llm` is local.

    The server's URL is not a usable identifier, because it can change and can contain a password.
    """
    return (
        RemoteJobModel(llm, {"model": model}, {}).name
        if registry.resolve_adapter_layers(llm)[-1].is_remote
        else None
    )
