import pytest

import constrain
from support.cli_fixtures import model, run_cli, run_extract  # noqa: F401


@pytest.fixture
def read_document(tmp_path):
    """Return a function that writes `data` to the file `name` and reads it as a document."""

    def write_and_read(name, data):
        (tmp_path / name).write_bytes(data)
        return constrain.read_document(tmp_path / name)

    return write_and_read
