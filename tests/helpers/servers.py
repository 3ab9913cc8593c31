"""These start servers, call them and watch their processes."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from benchmarks.servers import Server

KEY = "open-sesame-123"


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def send(server, body=None, path="/", headers=None):
    """Sends a request and returns its open connection. A body that is not bytes goes as JSON."""
    if body is not None and not isinstance(body, bytes):
        body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
    headers = {**getattr(server, "headers", {}), **(headers or {})}
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=600)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def receive(connection):
    try:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def call(server, body=None, path="/", headers=None):
    return receive(send(server, body, path, headers))


def get(server, path):
    return call(server, path=path)


def call_all(server, bodies, clients=None):
    with ThreadPoolExecutor(clients or len(bodies)) as pool:
        return list(pool.map(lambda body: call(server, body), bodies))


def metric(server, name, label=""):
    lines = get(server, "/metrics").body.decode().splitlines()
    samples = (line for line in lines if line.startswith((name + " ", name + "{")) and label in line)
    return sum(float(sample.split()[-1]) for sample in samples)


def in_progress(server):
    """Returns how many POST / requests the front holds."""
    return metric(server, "bentoml_service_request_in_progress", 'endpoint="/",')


def processes(server, role):
    return [process for name, process in server.processes() if name == role]


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def frozen(server):
    """Holds the model still, so that requests pile up however fast the machine is."""
    runners = processes(server, "runner")
    assert runners
    for runner in runners:
        runner.suspend()
    try:
        yield
    finally:
        for runner in runners:
            runner.resume()


@contextmanager
def serving(model, **env):
    with Server({"HF_MODEL_ID": str(model), **env}) as server:
        server.wait_until_ready()
        yield server
