"""Runs the stored batches of a live server, oldest first, at a lower priority than interactive requests."""

import asyncio
import logging
import os
import shutil
import time
from contextlib import closing, suppress
from functools import partial

from filelock import FileLock, Timeout
from starlette.applications import Starlette

from tiffin.errors import Unavailable, one_line
from tiffin.front.gateway import Gateway, pin
from tiffin.jobs import batch_files, openai_lines
from tiffin.jobs.calls import answer
from tiffin.jobs.identity import obstacle, pin_of
from tiffin.jobs.in_flight import Answers, InFlightRows
from tiffin.jobs.journal import Journal
from tiffin.jobs.store import OPEN, Store, now
from tiffin.jobs.usage import batch_usage
from tiffin.messages import Json

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2  # Polling finds the batches that another server or front worker has created or left.
_RETRY_SECONDS = 30
_SWEEP_SECONDS = 600
_LIGHT_WINDOW = 128


class _Stopped(Exception):
    """The batch has been cancelled, or has run out of time."""


class Batches:
    def __init__(self, app: Starlette, store: Store, works: bool = True) -> None:
        self.store = store
        self._app = app
        self._woken = asyncio.Event()
        self._working: dict[str, asyncio.Task[None]] = {}
        self._answering: str | None = None  # Only this batch may send requests to the model.
        self._refused: dict[str, dict[str, str]] = {}  # Each of these waits for other models than those of its keys.
        self._retry_at: dict[str, float] = {}
        self._poll_task = asyncio.create_task(self._poll()) if works else None

    def wake(self) -> None:
        self._woken.set()

    async def close(self) -> None:
        if not self._poll_task:
            return
        tasks = [self._poll_task, *self._working.values()]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    async def _poll(self) -> None:
        swept = -float("inf")
        while True:
            self._woken.clear()
            try:
                if time.monotonic() > swept + _SWEEP_SECONDS:
                    await asyncio.to_thread(self.store.sweep)
                    swept = time.monotonic()
                for batch in await asyncio.to_thread(self.store.open_batches):
                    self._claim(batch)
            except Exception as error:
                logger.error("%s cannot be read; trying again soon: %s", self.store.index, one_line(error))
                await asyncio.sleep(_RETRY_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _POLL_SECONDS)

    def _claim(self, batch: Json) -> None:
        """Starts the batch if its slot is free. One batch may use the model while another is validated or finished."""
        name, status = batch["id"], self._app.state.gateway.poller.status
        needs_model = batch["status"] == "in_progress" and now() < batch["expires_at"]
        slot_taken = self._answering if needs_model else self._working.keys() - {self._answering}
        if slot_taken or name in self._working or time.monotonic() < self._retry_at.get(name, 0):
            return
        if needs_model and (not status or batch["model"] not in status.names or self._refused.get(name) == status.keys):
            return
        (folder := self.store.path(name)).mkdir(exist_ok=True)
        lock = FileLock(folder / "lock")
        with suppress(Timeout):  # Another server holds the batch.
            lock.acquire(timeout=0)
            self._answering = name if needs_model else self._answering
            self._working[name] = asyncio.create_task(self._work(name, lock))

    async def _work(self, name: str, lock: FileLock) -> None:
        try:
            batch = await asyncio.to_thread(self.store.get, "batch", name)
            self._retry_at.pop(name, None)
            if batch["status"] in OPEN and not os.path.lexists(self.store.path(batch["input_file_id"])):
                gone = _errors("invalid_file", "the input file is gone")
                batch = await asyncio.to_thread(self.store.update, name, lambda _: {"status": "failed", "errors": gone})
            elif batch["status"] == "validating":
                batch = await asyncio.to_thread(self._validate, batch)
            elif batch["status"] in OPEN and (name != self._answering or await self._may_answer(batch)):
                with closing(await asyncio.to_thread(Journal, self.store.path(name))) as journal:
                    if name == self._answering:
                        await self._answer(batch, journal)
                    batch = await asyncio.to_thread(self._finish, name, journal)
            if batch["status"] not in OPEN:
                await asyncio.to_thread(shutil.rmtree, self.store.path(name), ignore_errors=True)
        except Unavailable:
            self._retry_at[name] = time.monotonic() + _POLL_SECONDS
        except Exception:
            logger.exception("%s cannot go on; its finished requests are kept, and it is tried again soon", name)
            self._retry_at[name] = time.monotonic() + _RETRY_SECONDS
        finally:
            lock.release()
            self._answering = None if name == self._answering else self._answering
            del self._working[name]
            self.wake()

    async def _may_answer(self, batch: Json) -> bool:
        """Returns whether this server's model may answer the batch. If not, the batch's `errors` say why it waits."""
        private = await asyncio.to_thread(self.store.private, batch["id"])
        gateway: Gateway = self._app.state.gateway
        errors, status = None, await gateway.poller.known_status()
        pin.set(pin_of(batch, private, gateway, status))  # It holds for this batch's task, and so for its rows.
        if reason := await obstacle(batch, private, gateway):
            self._refused[batch["id"]] = status.keys
            logger.warning("%s waits: %s", batch["id"], reason)
            errors = _errors("waiting_for_model", f"the batch waits: {reason}")
        fields = {"errors": errors}
        await asyncio.to_thread(self.store.update, batch["id"], lambda x: {} if x.get("errors") == errors else fields)
        return not reason

    def _validate(self, batch: Json) -> Json:
        total, errors = batch_files.check_requests(self.store, batch)
        fields: Json = {"status": "in_progress", "request_counts": {"total": total, "completed": 0, "failed": 0}}
        if errors:
            fields = {"status": "failed", "errors": {"object": "list", "data": errors}}
        return self.store.update(batch["id"], lambda latest: fields if latest["status"] == "validating" else {})

    async def _answer(self, batch: Json, journal: Journal) -> None:
        gateway: Gateway = self._app.state.gateway
        status = await gateway.poller.known_status()
        # With TIFFIN_MODELS, each line may name another model, so any of them may be slow.
        slow = status.listed or (await gateway.default.description())["slow"]
        # Half of a language model's batch stays free for interactive requests.
        window = min(1024, status.workers * (max(1, status.max_batch_size // 2) if slow else _LIGHT_WINDOW))
        total = batch["request_counts"]["total"]
        finished = await asyncio.to_thread(journal.finished, total)
        done, failed, _ = await asyncio.to_thread(journal.counts)

        def save(answers: Answers) -> None:
            nonlocal done, failed
            journal.save(answers)
            done, failed = done + len(answers), failed + sum(each.error is not None for _, each in answers)
            counts = {"request_counts": {"total": total, "completed": done - failed, "failed": failed}}
            latest = self.store.update(batch["id"], lambda _: counts if answers else {})
            if latest["status"] != "in_progress" or now() >= latest["expires_at"]:
                raise _Stopped

        lines = batch_files.requests(self.store, batch)
        rows = ((row, openai_lines.call_of(line)) for row, line in lines if not finished[row])
        with suppress(_Stopped):
            send = partial(answer, self._app, background=True)
            await InFlightRows(send, lambda answers: asyncio.to_thread(save, answers), window).run(rows)

    def _finish(self, name: str, journal: Journal) -> Json:
        done, failed, _ = journal.counts()

        def finalizing(latest: Json) -> Json:
            whole = done == latest["request_counts"]["total"]
            return {"status": "finalizing"} if whole and latest["status"] == "in_progress" else {}

        batch = self.store.update(name, finalizing)
        if batch["status"] == "in_progress" and now() < batch["expires_at"]:
            return batch  # Another server has just validated it.
        status = {"finalizing": "completed", "cancelling": "cancelled", "in_progress": "expired"}[batch["status"]]
        total, keep_seconds = batch["request_counts"]["total"], self.store.private(name)["output_seconds"]
        ids = batch_files.write_results(self.store, batch, journal, status) if total else {}
        files = [self.store.file_object(ids[x], f"{name}_{x}.jsonl", "batch_output", keep_seconds) for x in ids]
        counts = {"total": total, "completed": done - failed, "failed": failed + total - done}
        fields: Json = {"status": status, "request_counts": counts, "usage": batch_usage(batch["endpoint"], journal)}
        fields |= {f"{kind}_file_id": ids[kind] for kind in ids}
        return self.store.update(name, lambda _: fields, files)


def _errors(code: str, message: str) -> Json:
    return {"object": "list", "data": [{"code": code, "message": message}]}
