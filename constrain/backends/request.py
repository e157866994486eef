"""The base class of local and remote requests."""

from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop

from constrain.chat.prompts import Prompt
from constrain.decoding.options import Options
from constrain.engine.job_runner import Job, TaskDriver
from constrain.engine.output_processor import create_empty_failure
from constrain.engine.request import BaseOutput
from constrain.errors import ModelClosed
from constrain.results import Generation, Producer


class BaseRequest(ABC):
    """The model and options of one public API call, and the factory for its outputs."""

    def __init__(self, options: Options, producer: Producer) -> None:
        self.options = options
        self.producer = producer

    @abstractmethod
    def create_output(self, constraint: object, prompt: Prompt) -> BaseOutput: ...

    @abstractmethod
    def validate_constraint(self, constraint: object) -> None:
        """Raise any error that `constraint` would cause with every prompt."""

    @abstractmethod
    def get_driver(self, event_loop: AbstractEventLoop | None = None) -> TaskDriver:
        """Return the driver for this request's jobs. An async caller passes its `event_loop`."""

    @property
    def is_cancelled(self) -> bool:
        return self.options.cancel is not None and self.options.cancel.is_set()

    def create_job(self, constraint: object, prompt: Prompt) -> Job[Generation]:
        """Return the job for one prompt of a batch. Its failure does not stop the other jobs."""
        try:
            output = self.create_output(constraint, prompt)
        except Exception as error:
            return self.create_failure(error)
        return (yield from output.run_as_job())

    def create_failure(self, error: Exception) -> Generation:
        """Return the failed result for a prompt that could not start. Re-raise `ModelClosed`."""
        if isinstance(error, ModelClosed):
            raise error
        return create_empty_failure(error, self.producer)

    def _get_options(self, max_tokens: int | None) -> Options:
        """Return the options, with `max_tokens` overridden unless it is None."""
        if max_tokens is None:
            return self.options
        return self.options.model_copy(update={"max_tokens": max_tokens})
