"""A private name that BentoML or uvicorn has renamed stops the start."""

import pytest
from bentoml._internal.marshal.dispatcher import CorkDispatcher
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tiffin.config.settings import Settings
from tiffin.errors import StartupError
from tiffin.serving.connections import guard_connections
from tiffin.serving.dispatcher import EagerDispatcher


def test_a_dispatcher_whose_queue_was_renamed_is_refused():
    stock = CorkDispatcher(1000, 8, fallback=list)
    assert EagerDispatcher(stock, Settings()).max_batch_size == 8
    stock._jobs = vars(stock).pop("_queue")
    with pytest.raises(StartupError, match=r"CorkDispatcher\._queue is missing from bentoml"):
        EagerDispatcher(stock, Settings())


def test_a_protocol_that_lacks_a_method_which_we_override_is_refused(monkeypatch):
    monkeypatch.delattr(HttpToolsProtocol, "_should_upgrade")
    with pytest.raises(StartupError, match="_should_upgrade"):
        guard_connections(1)
