"""No patch is observable outside an activation. Each scenario runs in its own process."""

import dataclasses
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import constrain
from support.hookable_model import HookableModel

PRELUDE = """
import asyncio, concurrent.futures, csv, multiprocessing.pool, sys, threading
import anyio.to_thread

def capture_state():
    futures = concurrent.futures
    owners = (threading.Thread, futures.Executor, futures.ThreadPoolExecutor, futures.Future,
              multiprocessing.pool.Pool, asyncio.BaseEventLoop, anyio.to_thread)
    attribute_ids = [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
    return attribute_ids, sys.getrecursionlimit(), csv.field_size_limit()

def generate_in_thread(llm):
    outputs = []
    thread = threading.Thread(target=lambda: outputs.append(llm.generate_text()))
    thread.start()
    thread.join()
    return outputs[0]

def run_activation(callback=lambda: None):
    import constrain, hookable_model
    llm = hookable_model.HookableModel()
    def iterate_outputs():
        with constrain.activate(llm, constrain.regex("[0-9]+")):
            callback()
            yield generate_in_thread(llm)
    assert list(iterate_outputs()) == ["123"] and generate_in_thread(llm) == "free"
"""
SENTRY_SETUP = """
import sentry_sdk
def enable_tracing():
    sentry_sdk.init(auto_enabling_integrations=False)
def is_traced():
    with sentry_sdk.isolation_scope() as scope:
        scope.set_tag("a", "b")
        class Probe:
            generate_text = staticmethod(lambda: sentry_sdk.get_isolation_scope()._tags.get("a"))
        return generate_in_thread(Probe) == "b"
"""
OPEN_TELEMETRY_SETUP = """
from opentelemetry import context
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
enable_tracing = ThreadingInstrumentor().instrument
def is_traced():
    context.attach(context.set_value("a", "b"))
    class Probe:
        generate_text = staticmethod(lambda: context.get_value("a"))
    return generate_in_thread(Probe) == "b"
"""


def run_program(*parts, interpreter_options=()):
    program = "\n".join(map(textwrap.dedent, (PRELUDE, *parts)))
    working_directory = Path(sys.modules[HookableModel.__module__].__file__).parent
    process = subprocess.run(
        [sys.executable, *interpreter_options, "-c", program],
        cwd=working_directory,
        capture_output=True,
        text=True,
    )
    assert not (process.returncode or process.stderr), process.stderr


def test_import_and_activation_leave_global_state_unchanged():
    run_program("""
        initial_state = capture_state()
        import constrain
        assert capture_state() == initial_state
        run_activation()
        assert capture_state() == initial_state
    """)


@pytest.mark.parametrize(
    "tracer_setup", [SENTRY_SETUP, OPEN_TELEMETRY_SETUP], ids=["sentry", "opentelemetry"]
)
@pytest.mark.parametrize(
    "order",
    [
        "enable_tracing(); run_activation()",
        "run_activation(); enable_tracing()",
        "run_activation(enable_tracing)",
    ],
)
def test_tracer_and_activation_work_in_any_order(tracer_setup, order):
    run_program(tracer_setup, order, "assert is_traced(); run_activation(); assert is_traced()")


def test_activation_works_after_tracer_is_uninstrumented():
    uninstrument_code = "enable_tracing(); run_activation(); ThreadingInstrumentor().uninstrument()"
    run_program(OPEN_TELEMETRY_SETUP, uninstrument_code, "assert not is_traced(); run_activation()")


INHERIT_CONTEXT = ("-X", "thread_inherit_context=1")
LAZY_IMPORTS = ("-X", "lazy_imports=all")
requires_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


def test_consumer_thread_does_not_inherit_generator_activation():
    program = """
        import constrain, hookable_model
        llm = hookable_model.HookableModel()
        is_resumed = threading.Event()
        outputs = []
        thread = threading.Thread(
            target=lambda: is_resumed.wait() and outputs.append(llm.generate_text())
        )
        def generate_outputs():
            with constrain.activate(llm, constrain.regex("[0-9]+")):
                yield llm.generate_text()
                is_resumed.set()
                thread.join()
        for output in generate_outputs():
            outputs.append(output)
            thread.start()
        assert outputs == ["123", "free"], outputs
    """
    run_program(program, interpreter_options=INHERIT_CONTEXT)


def test_finished_thread_with_inherited_context_releases_hooks():
    program = """
        import constrain, hookable_model
        llm = hookable_model.HookableModel()
        outputs = []
        with constrain.activate(llm, constrain.regex("[0-9]+")):
            thread = threading.Thread(target=lambda: outputs.append(llm.generate_text()))
            thread.start()
            thread.join()
        assert outputs == ["123"] and not llm.is_hooked
    """
    run_program(program, interpreter_options=INHERIT_CONTEXT)


@requires_lazy_imports
def test_fastapi_dependency_activates_endpoint_with_lazy_imports():
    program = """
        import constrain, fastapi, hookable_model
        from fastapi.testclient import TestClient
        llm = hookable_model.HookableModel()
        def activate_model():
            with constrain.activate(llm, constrain.regex("[0-9]+")):
                yield
        app = fastapi.FastAPI()
        app.get("/", dependencies=[fastapi.Depends(activate_model)])(lambda: llm.generate_text())
        assert TestClient(app).get("/").json() == "123"
        run_activation()
    """
    run_program(program, interpreter_options=LAZY_IMPORTS)


@requires_lazy_imports
def test_llama_methods_are_wrapped_with_lazy_imports():
    program = """
        import constrain, llama_cpp
        constrain.ConstrainError
        assert hasattr(llama_cpp.Llama.create_completion, "__wrapped__")
    """
    run_program(program, interpreter_options=LAZY_IMPORTS)


def test_frozen_exception_propagates_through_activation():
    @dataclasses.dataclass(frozen=True)
    class NotFound(Exception):
        key: str

    with pytest.raises(NotFound), constrain.activate(HookableModel(), constrain.regex("a")):
        raise NotFound("a")
