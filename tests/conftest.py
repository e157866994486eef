import contextlib
import os
import random
import warnings

import pytest
from huggingface_hub import constants as hub_constants

import constrain
from constrain.backends.drivers import settings_registry
from constrain.engine.model_settings import ModelSettings
from support.cost_models import DEFAULT_COST_MODEL, NO_DRAFTING_COST_MODEL

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SEED_GENERATOR = random.Random(0)

# epoll takes at most 2**31 ms, and httpcore2 raises OverflowError for a longer connect timeout.
# The environment variable reaches subprocesses; this process may have read it already.
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 2_000_000)
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(hub_constants.HF_HUB_ETAG_TIMEOUT)


def create_deterministic_settings():
    """Return model settings with which drafts and seeds are the same on every machine."""
    return ModelSettings(cost_model=DEFAULT_COST_MODEL, seed_generator=_SEED_GENERATOR)


# The factory also covers the models that the command, the server and the docs' snippets load.
settings_registry.create_settings = create_deterministic_settings


def pytest_configure():
    """Pin each xdist worker to a disjoint set of cores, so that their threads do not contend."""
    worker_id = os.environ.get("PYTEST_XDIST_WORKER")
    if worker_id is None or not hasattr(os, "sched_setaffinity"):
        return
    cores = sorted(os.sched_getaffinity(0))
    worker_count = min(int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), len(cores))
    worker_cores = cores[int(worker_id.removeprefix("gw")) % worker_count :: worker_count]
    os.sched_setaffinity(0, worker_cores)
    os.environ["OMP_NUM_THREADS"] = str(len(worker_cores))


def pytest_collection_modifyitems(items):
    """Add the `real_model` marker to each test that uses a downloaded model."""
    for item in items:
        if {"repository", "gguf_file", "granite_file", "pipeline"} & set(item.fixturenames):
            item.add_marker(pytest.mark.real_model)


@pytest.fixture(autouse=True)
def reset_seed_generator():
    """Make the seeds of calls without `seed` independent of the tests that ran before."""
    _SEED_GENERATOR.seed(0)


@pytest.fixture
def disable_drafting(monkeypatch):
    """Return a function that disables automatic drafting for one model until the test ends.

    Rejected draft tokens would otherwise add to the count of evaluated tokens.
    """

    def set_cost_model(model):
        monkeypatch.setattr(
            settings_registry.get_settings(model), "cost_model", NO_DRAFTING_COST_MODEL
        )

    return set_cost_model


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture(scope="session")
def gguf_file():
    return constrain.model_file(f"{REPOSITORY}:Q8_0")


@pytest.fixture(scope="session")
def llama(gguf_file):
    return constrain.load(gguf_file, n_ctx=1024)


@pytest.fixture(scope="session")
def granite_file():
    """The path of the smallest model that is trained for tool calling."""
    return constrain.model_file("ibm-granite/granite-4.0-350m")


@pytest.fixture(scope="session")
def granite(granite_file):
    return constrain.load(granite_file, n_ctx=2048)


@pytest.fixture(scope="session")
def pipeline():
    return constrain.load(REPOSITORY, backend="transformers", dtype="float32")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONSTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def ignore_early_close():
    """Suppress `ClosedEarlyWarning`, for tests that tolerate an exhausted token budget."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", constrain.ClosedEarlyWarning)
        yield


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    from support import tiny_models

    return tiny_models.save_sentencepiece_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_file(tiny_model_directory, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONSTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        return constrain.model_file(f"{tiny_model_directory}:F32")


@pytest.fixture
def serve():
    """Yield a function that serves a model on loopback and returns a client for that server."""
    from support import loopback_server

    with contextlib.ExitStack() as stack:
        yield lambda llm, **settings: stack.enter_context(
            loopback_server.serve_model(llm, **settings)
        )
