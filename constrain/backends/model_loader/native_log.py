"""Capture of llama.cpp's error log, which llama-cpp-python hides by misreading the log level."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

import llama_cpp

_LOG_LEVEL_ERROR = 4
_MAX_LINE_COUNT = 4
_thread_state = threading.local()


class NativeErrorLog(list[str]):
    def __str__(self) -> str:
        """Return the first distinct lines, which state the root cause."""
        lines = list(dict.fromkeys("".join(self).strip().splitlines()))
        return "; ".join(lines[:_MAX_LINE_COUNT]) or "no error was logged"


@functools.cache
def install_log_callback() -> Any:
    """Install and return a log callback that chains to llama.cpp's previous callback."""
    previous_callback = llama_cpp.llama_log_callback()
    previous_user_data = ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.byref(previous_callback), ctypes.byref(previous_user_data))

    def handle_log_message(level: int, text: bytes, _: object) -> None:
        errors = getattr(_thread_state, "errors", None)
        if errors is not None and level == _LOG_LEVEL_ERROR:
            errors.append(text.decode(errors="replace"))
        if errors is None or _thread_state.is_verbose:
            previous_callback(level, text, previous_user_data)

    callback = llama_cpp.llama_log_callback(handle_log_message)
    llama_cpp.llama_log_set(callback, ctypes.c_void_p())
    return callback


@contextlib.contextmanager
def capture_native_errors(is_verbose: bool = False) -> Iterator[NativeErrorLog]:
    """Collect the errors that llama.cpp logs in this thread. Print its log only if `is_verbose`."""
    install_log_callback()
    previous_state = dict(vars(_thread_state))
    _thread_state.is_verbose = is_verbose
    _thread_state.errors = NativeErrorLog()
    try:
        yield _thread_state.errors
    finally:
        _thread_state.errors = None
        vars(_thread_state).update(previous_state)
