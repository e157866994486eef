"""Evaluation of a model's lazy arrays, so that any thread can run the model.

MLX can evaluate a lazy array only in the thread that created it. `mlx_lm.load` evaluates the
parameters, but not the private constants, such as the frequencies of a scaled RoPE.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from constrain.errors import UnsupportedModel
from constrain.utils.fork_safety import ForkSafeLock

type _KeyPath = tuple[str | int, ...]

_FOREIGN_STREAM_MESSAGE = "in current thread"
"""The end of the `RuntimeError` message for an array that belongs to another thread's stream."""

_evaluated_model_ids: set[int] = set()
_lock = ForkSafeLock()


def get_model_arguments(model: Any) -> Any:
    """Return the `ModelArgs` that `model` was constructed from, or None."""
    return getattr(model, "args", None) or getattr(model, "config", None)


def evaluate_model_arrays(model: Any) -> None:
    """Evaluate every array of `model`, once per model.

    Raises:
        UnsupportedModel: A lazy array belongs to another thread and cannot be recomputed.
    """
    with _lock:
        if id(model) in _evaluated_model_ids:
            return
        foreign_paths = [path for path, array in _iterate_arrays(model) if not _try_evaluate(array)]
        if foreign_paths:
            _recompute_constants(model, foreign_paths)
        weakref.finalize(model, _evaluated_model_ids.discard, id(model))
        _evaluated_model_ids.add(id(model))


def _iterate_arrays(node: Any, path: _KeyPath = ()) -> Iterator[tuple[_KeyPath, mx.array]]:
    """Yield the arrays under `node` with their key paths. An MLX module is a dict."""
    if isinstance(node, mx.array):
        yield path, node
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _iterate_arrays(child, (*path, key))


def _try_evaluate(array: mx.array) -> bool:
    """Evaluate `array`, or return False if only another thread can."""
    try:
        mx.eval(array)
    except RuntimeError as error:
        if _FOREIGN_STREAM_MESSAGE not in str(error):
            raise
        return False
    return True


def _is_constant(path: _KeyPath) -> bool:
    """Return True if MLX excludes `path` from the parameters, so no checkpoint sets its value."""
    return any(str(key).startswith("_") for key in path)


def _recompute_constants(model: Any, paths: list[_KeyPath]) -> None:
    """Replace the arrays at `paths` with those of a new instance of the model's class.

    The new instance allocates no weights, because its parameters are never evaluated.
    """
    arguments = get_model_arguments(model)
    can_recompute = arguments is not None and all(map(_is_constant, paths))
    new_arrays = dict(_iterate_arrays(type(model)(arguments))) if can_recompute else {}
    for path in sorted(paths, key=_is_constant):
        if path not in new_arrays or not _try_evaluate(new_arrays[path]):
            raise UnsupportedModel(
                f"the array {'.'.join(map(str, path))} of this MLX model is lazy, and only the "
                "thread that created it can evaluate it; call mlx.core.eval(model.state) there"
            )
        container = model
        for key in path[:-1]:
            container = container[key]
        container[path[-1]] = new_arrays[path]
