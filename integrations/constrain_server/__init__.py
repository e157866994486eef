"""The server behind `constrain serve`, for OpenAI's chat, completions and responses APIs."""

from constrain_server.app import create_app
from constrain_server.runner import serve
from constrain_server.settings import Settings

__all__ = ["Settings", "create_app", "serve"]
