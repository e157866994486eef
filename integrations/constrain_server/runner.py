"""The uvicorn runner for the server."""

import contextlib
import socket
import sys
import warnings

import uvicorn

import constrain
from constrain_server.app import create_app
from constrain_server.settings import Settings


def serve(llm: constrain.LLM, model_name: str, settings: Settings | None = None) -> None:
    """Serve `llm` as `model_name` until Ctrl-C, then finish the pending requests and return."""
    settings = settings or Settings()
    server = uvicorn.Server(uvicorn.Config(create_app(llm, model_name, settings), ws="none"))
    is_ipv6 = ":" in settings.host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    with socket.create_server((settings.host, settings.port), family=family) as listener:
        # Nagle's algorithm would delay a small response until the client acknowledges the headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host = f"[{settings.host}]" if is_ipv6 else settings.host
        port = listener.getsockname()[1]
        print(f"serving {model_name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
        # uvicorn re-raises the signal after its shutdown.
        with warnings.catch_warnings(), contextlib.suppress(KeyboardInterrupt):
            # These warnings concern the client, so they are reported in the response.
            warnings.simplefilter("ignore", constrain.ClosedEarlyWarning)
            warnings.simplefilter("error", constrain.EmptySchemaWarning)
            server.run([listener])
