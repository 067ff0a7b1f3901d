"""The directory in which the slow checks work."""

from importlib.util import find_spec

import pytest
from workspace import COMMANDS, NEED_K2, make, write_inputs


@pytest.fixture(scope="session")
def _made(tmp_path_factory):
    directory = tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("LWRNNLM_WORKERS", "1")
        write_inputs(directory)
        make(*(x for x in COMMANDS if find_spec("k2") or x not in NEED_K2))
    return directory


@pytest.fixture
def work(_made, monkeypatch):
    """Enters a directory with the inputs and outputs of every command."""
    monkeypatch.chdir(_made)
    return _made
