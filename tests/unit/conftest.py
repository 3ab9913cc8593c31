import pytest

from tiffin import cli
from tiffin.jobs.calls import Answer
from tiffin.jobs.fingerprint import Fingerprint


@pytest.fixture
def instant(monkeypatch):
    """Each row's answer is the body that it would send."""

    def answer(rows, loaded, save):
        loaded(Fingerprint("echo"))
        save([(at, call if isinstance(call, Answer) else Answer(200, call.body)) for at, call in rows])

    monkeypatch.setattr(cli, "LocalAnswerer", lambda _: answer)
