"""This runs the real front over a model in this process, because a whole server takes seconds to start."""

import socket
import threading
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import uvicorn

from tiffin.config.prompts import read_templates
from tiffin.formats.packing import pack, unpack
from tiffin.front.app import build_app
from tiffin.front.gateway import Gateway
from tiffin.messages import LENGTH


class _ModelService:
    def __init__(self, model):
        self._model = model

    async def call(self, api, requests=(), **_):
        if api == "describe":
            return self._model.info
        if api == "totals":
            return {}
        if api == "status":
            return {
                "model_id": "model",
                "workers": 1,
                "max_batch_size": 64,
                "max_wait_ms": 0,
                "state": "ready",
                "loaded": self._model.info,
            }
        return list(map(pack, self._model.replies([unpack(each[2]) for each in requests])))

    async def stream(self, request):
        for reply in map(pack, self._model.all_replies([unpack(request[2])])[0]):
            framed = LENGTH.pack(len(reply)) + reply
            yield framed[:5]  # A network may cut a message anywhere.
            yield framed[5:]

    async def close(self):
        pass


@contextmanager
def front(model, port=0):
    app = build_app(model.settings)
    app.state.templates = read_templates(model.settings.tiffin_prompts)

    @asynccontextmanager
    async def lifespan(_):
        app.state.gateway = Gateway(_ModelService(model), model.settings, "http://front")
        yield
        await app.state.gateway.close()

    app.router.lifespan_context = lifespan
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()
