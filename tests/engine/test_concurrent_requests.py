"""Isolation of concurrent calls from another call's fork, interrupt, slowness or error."""

import contextlib
import multiprocessing
import signal
import threading
import time

import pydantic
import pytest

import constrain
from support.scripted_model import LENIENT_OPTIONS, ScriptedModel


def generate_letters(model, letter_count, **options):
    letters = constrain.regex(f"[a-z]{{{letter_count}}}")
    return constrain.generate(model, letters, "a", **LENIENT_OPTIONS, **options).text


@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_during_forward_pass_does_not_hang():
    model = ScriptedModel()
    pass_started = threading.Event()
    fork_finished = threading.Event()

    def run_child():
        model.forward_pass_hook = lambda _: None
        with contextlib.suppress(constrain.ConstrainError):
            generate_letters(model, 5)

    model.forward_pass_hook = lambda _: (pass_started.set(), fork_finished.wait())
    parent_thread = threading.Thread(target=generate_letters, args=(model, 5))
    parent_thread.start()
    pass_started.wait()
    child = multiprocessing.get_context("fork").Process(target=run_child)
    child.start()
    fork_finished.set()
    parent_thread.join()
    child.join(60)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


def test_sigint_interrupts_only_main_thread_call():
    class InterruptingPredictor(constrain.TokenPredictor):
        """Raises SIGINT while the main thread is decoding the other thread's output."""

        is_armed = True

        def propose(self, draft):
            if self.is_armed and threading.current_thread() is threading.main_thread():
                self.is_armed = False
                signal.raise_signal(signal.SIGINT)

    model = ScriptedModel()
    texts = []
    other_thread = threading.Thread(
        target=lambda: texts.append(generate_letters(model, 20, draft=InterruptingPredictor()))
    )
    model.forward_pass_hook = lambda _: (
        time.sleep(0.01) if other_thread.ident else other_thread.start()
    )
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            generate_letters(model, 3000)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    other_thread.join()
    assert [len(text) for text in texts] == [20]


def test_slow_task_is_throttled():
    class SlowPredictor(constrain.TokenPredictor):
        def propose(self, draft):
            deadline = time.thread_time() + 0.05
            while time.thread_time() < deadline:
                pass

    model = ScriptedModel()
    batch_sizes = []
    model.forward_pass_hook = lambda feeds: batch_sizes.append(len(feeds))
    slow_stream = constrain.stream(
        model, constrain.regex("[a-z]{3000}"), "b", draft=SlowPredictor(), answer_first=False
    )
    with contextlib.closing(slow_stream):
        next(slow_stream)
        assert len(generate_letters(model, 100)) == 100
    assert 0 < batch_sizes.count(2) < len(batch_sizes) / 2


async def test_validator_stop_iteration_propagates_to_async_caller():
    class Answer(pydantic.BaseModel):
        flag: bool

        @pydantic.field_validator("flag")
        @classmethod
        def raise_stop_iteration(cls, value):
            return next(iter(()))

    with pytest.raises(RuntimeError, match="StopIteration"):
        await constrain.agenerate(ScriptedModel(), Answer, "a")
