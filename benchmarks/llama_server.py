"""Helpers that start and call `llama-server` or `constrain serve`."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request

import openai

import constrain


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def request_first_choice(url, body):
    """POST `body` as JSON to `url`, and return the first choice of the response."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]


def request_chat_message(url, body):
    """Request a chat completion from the server at `url`, and return its message."""
    return request_first_choice(f"{url}/v1/chat/completions", body)["message"]


@contextlib.contextmanager
def run_server(command):
    """Run the server `command` on a free loopback port, and yield its URL once it is healthy."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_healthy(url):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} exited with status {server.returncode}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _is_healthy(url):
    try:
        urllib.request.urlopen(f"{url}/health").close()
    except urllib.error.URLError, ConnectionError:
        return False
    return True


def add_server_argument(parser):
    parser.add_argument(
        "--server", metavar="URL", help="call this server instead of loading --model"
    )


def load_model_or_client(args, name, **load_options):
    """Return an OpenAI client if `args.server` is set, and otherwise load the model `name`."""
    if args.server is None:
        return constrain.load(name, **load_options)
    return openai.OpenAI(base_url=args.server, api_key="none")
