"""This stands in for an OpenTelemetry collector."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@contextmanager
def collecting():
    """Yields the collector's `url`, and its `spans`, each with the name of its service."""
    spans = []

    class Collect(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for group in sent.resource_spans:
                service = next(x.value.string_value for x in group.resource.attributes if x.key == "service.name")
                spans.extend((service, span) for scope in group.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collect) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{listener.server_port}", spans=spans)
        listener.shutdown()
