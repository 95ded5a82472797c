"""Each test starts on a machine of its own, with a store that works."""

import pytest
from support import stores, tiny


@pytest.fixture(autouse=True)
def working_store(in_empty_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_WORK_DIR", "")
    stores.on_machine("first")
    stores.hurry(monkeypatch.setattr)
    yield
    stores.before_requests(None)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """What `noisy_run` gives in a local folder."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    tiny.noisy_run(folder)
    return tiny.result(folder)
