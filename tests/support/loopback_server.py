"""Helpers that run a real server on loopback and connect the official OpenAI client to it."""

import contextlib
import socket
import threading
import time

import httpx
import openai
import uvicorn

from constrain_server import Settings, create_app
from support.scripted_model import CHAT_MESSAGES

CHAT_COMPLETIONS_ROUTE = "/chat/completions"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class LoopbackClient(openai.OpenAI):
    def create_chat_completion(self, **options):
        options = {"model": "any", "messages": CHAT_MESSAGES, "temperature": 0} | options
        return self.chat.completions.create(**options)

    def generate_text(self, **extra_body):
        return self.create_chat_completion(extra_body=extra_body).choices[0].message.content

    def post_raw_request(self, route=CHAT_COMPLETIONS_ROUTE, **options):
        return httpx.post(f"{self.base_url}{route[1:]}", **options)

    def get_queue_size(self):
        return httpx.get(str(self.base_url).replace("v1/", "health")).json()["outputs"]


@contextlib.contextmanager
def run_server(app):
    """Serve `app` in a background thread, and yield its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def serve_model(llm, **settings):
    """Serve `llm` with the given server `settings`, and yield a `LoopbackClient`."""
    with (
        run_server(create_app(llm, "the/model", Settings(**settings))) as url,
        LoopbackClient(base_url=url, api_key="key", max_retries=0) as client,
    ):
        yield client
