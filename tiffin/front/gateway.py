"""What the routes share: the queue, the model service's status, and a line to each model."""

import re
from typing import Literal

from tiffin.errors import NotFound, quoted
from tiffin.front.admission import Admission
from tiffin.front.calls import ModelService
from tiffin.front.line import Line
from tiffin.front.siblings import FROZEN, REFUSING, Siblings
from tiffin.front.watch import Watch
from tiffin.messages import Readiness, Target
from tiffin.metrics import queue_histogram
from tiffin.settings import Settings

_MAX_TASK_LINES = 64


class Gateway:
    def __init__(
        self, model: ModelService, settings: Settings, own_url: str | None = None, siblings: Siblings | None = None
    ) -> None:
        self.model = model
        self.settings = settings
        self.siblings = siblings or Siblings()
        self.watch = Watch(model, own_url, bool(settings.api_key), self.publish_guards)
        self.admission = Admission(settings, self.siblings)
        self.queue_seconds = queue_histogram()
        self.default = Line(model, self.watch, Target(), settings, self.siblings)
        self._lines = {Target(): self.default}

    @property
    def state(self) -> Readiness | Literal["stopping"]:
        return "stopping" if self.admission.stopping else self.watch.state

    @property
    def lines(self) -> list[Line]:
        return list(self._lines.values())

    def publish_guards(self) -> None:
        """Any front worker may be the one that is scraped."""
        guards = [line.guard for line in self.lines]
        self.siblings.put(FROZEN, any(guard.frozen for guard in guards))
        self.siblings.put(REFUSING, not all(guard.accepting for guard in guards))

    async def find_model(self, name: str) -> str:
        """Its name in the list. A folder's first slash may be lost in a path."""
        status = await self.watch.known_status()
        names = status.listed or [status.model_id]
        for candidate in (name, "/" + name):
            if candidate in names:
                return candidate
        raise NotFound(f"there is no model {quoted(name, 100)} here; this server has {', '.join(names)}")

    async def line_to(self, name: str) -> Line:
        name = await self.find_model(name)
        return self._line(Target("" if name == (await self.watch.known_status()).model_id else name))

    def line_for_task(self, own: Line, task: str) -> Line:
        """To another copy of that line's model."""
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", task):
            raise NotFound(f"there is no task {quoted(task)}")
        if len(copies := [target for target in self._lines if target.task]) >= _MAX_TASK_LINES:
            del self._lines[copies[0]]
        return self._line(Target(own.target.model, task))

    async def close(self) -> None:
        self.watch.stop()
        await self.model.close()

    def _line(self, target: Target) -> Line:
        if target not in self._lines:
            self._lines[target] = Line(self.model, self.watch, target, self.settings, self.siblings)
        return self._lines[target]
