"""The runner's process: loads a model, then answers its worker over a socket."""

import gc
import logging
import pickle
import select
import socket
from typing import Any

from tiffin.errors import BadInput, load_failure
from tiffin.messages import ForwardPass, Reply, Request
from tiffin.runner.handler import Handler
from tiffin.runner.load import load_handler
from tiffin.runner.scheduler import Scheduler
from tiffin.runner.wire import LENGTH, Cancel, Load, Loaded, LoadFailed, Progress, Submit, frame

logger = logging.getLogger(__name__)


def main(descriptor: str) -> None:
    worker = socket.socket(fileno=int(descriptor))
    worker.set_inheritable(False)
    try:
        _load_and_serve(worker)
    except (EOFError, ConnectionError):
        logger.debug("The worker has gone")


def _load_and_serve(worker: socket.socket) -> None:
    load: Load = _receive(worker)
    logging.basicConfig(
        format=f"%(asctime)s [%(levelname)s] [runner:{load.worker + 1}] %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S%z",
    )
    logging.getLogger("tiffin").setLevel(load.settings.log_level)
    try:
        handler, description = load_handler(load.settings, load.worker)
    except Exception as error:
        logger.debug("The load failed", exc_info=True)
        worker.sendall(frame(LoadFailed(load_failure(load.settings.model_name, error))))
        return
    gc.freeze()  # or each full collection walks the libraries' objects again
    worker.sendall(frame(Loaded(description)))
    _serve(worker, handler, description["task"], load.settings.tiffin_max_batch_size)


def _serve(worker: socket.socket, handler: Handler[Any], task: str, max_items: int) -> None:
    progress = Progress()

    def on_reply(request_id: int, reply: Reply) -> None:
        progress.replies[request_id] = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)

    def on_pass(forward: ForwardPass) -> None:
        progress.passes.append(forward)

    def submit(request_id: int, request: Request) -> None:
        request.task = request.task or task
        if request.task in handler.tasks:
            scheduler.submit(request_id, request)
        else:
            problem = f"this server runs {task}; start it with HF_TASK={request.task} for this route"
            on_reply(request_id, Reply(error=BadInput(problem)))

    scheduler = Scheduler(handler, max_items, on_reply, on_pass)
    while True:
        # Everything that has arrived is taken in before the next pass is chosen.
        while not (scheduler.busy or progress.replies) or select.select([worker], [], [], 0)[0]:
            match _receive(worker):
                case Submit(requests):
                    for request_id, payload in requests.items():
                        submit(request_id, pickle.loads(payload))
                case Cancel(request_ids):
                    for request_id in request_ids:
                        scheduler.cancel(request_id)
        if scheduler.busy:
            scheduler.step()
        if progress.replies or progress.passes:
            worker.sendall(frame(progress))
            progress = Progress()


def _receive(worker: socket.socket) -> Any:
    (length,) = LENGTH.unpack(_read(worker, LENGTH.size))
    return pickle.loads(_read(worker, length))


def _read(worker: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    unfilled = memoryview(data)
    while unfilled:
        count = worker.recv_into(unfilled)
        if not count:
            raise EOFError
        unfilled = unfilled[count:]
    return data
