"""A row waits for a model that is loading, but not for ever."""

import asyncio

from tiffin.errors import Unloadable
from tiffin.jobs import in_flight
from tiffin.jobs.calls import Answer, RouteCall


def test_rows_for_a_model_that_never_loads_fail_in_the_end(monkeypatch):
    monkeypatch.setattr(in_flight, "LOAD_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(in_flight, "RETRY_SECONDS", 0.01)
    saved = {}

    async def ask(call):
        if call.body == b"broken":
            raise Unloadable("the weights are broken")
        return Answer(200, call.body)

    async def save(answers):
        saved.update(answers)

    asyncio.run(in_flight.InFlightRows(ask, save, 1).run(enumerate(RouteCall("/", body) for body in (b"broken", b"1"))))
    assert saved == {0: Answer(503, b"null", "the weights are broken"), 1: Answer(200, b"1")}


def test_a_model_that_has_loaded_is_waited_for_again(monkeypatch):
    monkeypatch.setattr(in_flight, "RETRY_SECONDS", 0)
    monkeypatch.setattr(in_flight, "LOAD_PATIENCE_SECONDS", 0.3)
    steps, saved = iter(["fail", "slow", "fail", "answer"]), []

    async def ask(_):
        if (step := next(steps)) == "fail":
            raise Unloadable("not yet")
        await asyncio.sleep(0.35 * (step == "slow"))
        return Answer(200, b"1")

    async def save(answers):
        saved.extend(answer.status for _, answer in answers)

    asyncio.run(in_flight.InFlightRows(ask, save, 1).run(enumerate([RouteCall("/", b"{}")] * 2)))
    assert saved == [200, 200]
