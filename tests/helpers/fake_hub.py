"""This serves enough of the Hub's API on loopback for downloads that break, change and need a token."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.refused = set()  # It holds file names.
        self.token = None
        self.downloads = []

    def publish(self, model_id, files, revision="main"):
        commit = sha1(repr((model_id, files)).encode())
        self.revisions[model_id, revision] = self.revisions[model_id, commit] = commit, files


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401)
        if not route or (route[1], route[3]) not in hub.revisions:
            return self.answer(404)
        model_id, kind, revision, name = route.groups()
        commit, files = hub.revisions[model_id, revision]
        if kind == "revision":
            info = {"id": model_id, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, json.dumps(info).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": at, "size": len(data), "oid": sha1(data)} for at, data in files.items()]
            return self.answer(200, json.dumps(tree).encode())
        if self.command == "GET":
            if name in hub.refused:
                return self.answer(410)
            hub.downloads.append(name)
        return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{sha1(files[name])}"'})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
