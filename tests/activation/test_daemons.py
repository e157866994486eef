"""A daemon thread is inside an activation only while it is open, and then releases the model."""

import gc
import queue
import threading
import weakref

import pytest

import constrain
from support.hookable_model import HookableModel

DIGITS = constrain.regex("[0-9]+")


class Worker(threading.Thread):
    """A thread that runs submitted jobs, and returns their results or error messages."""

    def __init__(self, daemon):
        super().__init__(daemon=daemon)
        self.jobs, self.results = queue.Queue(), queue.Queue()

    def run(self):
        while self.execute_job(self.jobs.get()):
            pass

    def execute_job(self, job):
        try:
            self.results.put(job and job())
        except constrain.ConstrainError as error:
            self.results.put(str(error))
        return job is not None

    def run_job(self, job):
        self.jobs.put(job)
        return self.results.get()

    def stop(self):
        self.run_job(None)
        self.join()


def test_daemon_thread_call_raises_after_activation_ends():
    llm, other_llm = HookableModel(), HookableModel()
    worker = Worker(daemon=True)
    with constrain.activate(llm, DIGITS):
        worker.start()
        assert worker.run_job(lambda: llm.generate_text()) == "123"
    assert "activate(llm, None)" in worker.run_job(lambda: llm.generate_text())
    assert worker.run_job(constrain.constrained(llm, None)(lambda: llm.generate_text())) == "free"
    assert (worker.run_job(other_llm.generate_text), llm.generate_text()) == ("free", "free")
    worker.stop()
    assert vars(llm) == {}


@pytest.mark.parametrize("daemon", [True, False])
def test_only_non_daemon_thread_retains_model(daemon):
    llm = HookableModel()
    worker = Worker(daemon)
    with constrain.activate(llm, DIGITS):
        worker.start()
    model_reference = weakref.ref(llm)
    del llm
    gc.collect()
    output = worker.run_job(lambda: model_reference() and model_reference().generate_text())
    worker.stop()
    assert output == (None if daemon else "123")
