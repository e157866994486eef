"""A fake model for application tests, which requires neither weights nor a backend."""

from constrain.testing.fake_model import FakeModel
from constrain.testing.replies import Answer, Call, answer, call

__all__ = ["Answer", "Call", "FakeModel", "answer", "call"]
