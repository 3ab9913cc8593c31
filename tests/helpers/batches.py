"""These make batches for /v1/batches, and read their results."""

from tests.helpers.jobs import jsonl, read_jsonl, request_line
from tests.support import eventually
from tiffin.jobs import store as storing

EMBEDDINGS = "/v1/embeddings"


def create(client, content, endpoint=EMBEDDINGS, **options):
    data = content if isinstance(content, bytes) else jsonl(content).encode()
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def ended(client, batch):
    eventually(lambda: client.batches.retrieve(batch.id).status not in storing.OPEN)
    return client.batches.retrieve(batch.id)


def results(client, file_id):
    return read_jsonl(client.files.content(file_id).text) if file_id else []


def slow_lines(count, pause=0.02):
    return [request_line(str(at), "/predict", inputs=at, parameters={"pause": pause}) for at in range(count)]


def stored_batch(store):
    store.room()
    (path := store.path(storing.new_id("file"))).write_text(jsonl(slow_lines(1)))
    store.add_file(store.file_object(path.name, "in.jsonl", "batch", 3600))
    batch = {"id": storing.new_id("batch"), "status": "in_progress", "model": "model", "input_file_id": path.name}
    batch |= {
        "object": "batch",
        "endpoint": "/predict",
        "expires_at": storing.now() + 3600,
        "request_counts": {"total": 1, "completed": 0, "failed": 0},
    }
    store.add_batch(batch, {"output_seconds": 3600, "models": {"model": "same"}})
    return batch["id"]
