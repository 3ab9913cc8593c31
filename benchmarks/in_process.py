"""Runs a model as a runner does, but in this process."""

from typing import Any

from tiffin.config.settings import offline_settings
from tiffin.messages import Reply, Request
from tiffin.runner.load import load_handler
from tiffin.runner.work import Work


class InProcessModel:
    def __init__(self, model: str, settings: dict[str, Any]) -> None:
        chosen = {"hf_model_id": model, "hf_model_dir": None, "hf_task": None}
        self._handler, self.info = load_handler(offline_settings(**chosen, **settings))

    def answer(self, requests: list[Request]) -> list[Any]:
        replies: dict[int, Reply] = {}
        work = Work(self._handler, self.info["task"], self.info["max_batch_size"], replies.__setitem__, lambda _: None)
        for number, request in enumerate(requests):
            work.submit(number, request)
        while work.delay() is not None:
            work.step()
        if error := next((reply.error for reply in replies.values() if reply.error), None):
            raise error
        return [replies[number].result for number in range(len(requests))]
