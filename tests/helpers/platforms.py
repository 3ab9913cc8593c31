"""These call a server as each cloud does, and keep to the rules and limits that its documents state."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

from tests.helpers.servers import Answer, call, get

MB = 1 << 20
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


def _within(seconds, *request):
    started = time.monotonic()
    answer = call(*request)
    assert time.monotonic() - started < seconds
    return answer


def invoke_endpoint(server, body, content_type="application/json", accept="*/*"):
    """SageMaker's InvokeEndpoint. It returns the body and the custom attributes, and drops all other headers."""
    assert len(body) <= 6 * MB
    answer = _within(60, server, body, "/invocations", {"Content-Type": content_type, "Accept": accept})
    attributes = answer.headers.get(ATTRIBUTES, "")
    assert answer.status == 200 and len(answer.body) <= 6 * MB and re.fullmatch(r"[!-~]{0,1024}", attributes)
    return answer.body, dict(each.split("=", 1) for each in attributes.split(",") if each)


def transform(server, file, content_type, **job):
    """SageMaker's batch transform of one file, with SplitType Line and JoinSource Input. It returns the joined lines.

    The job's values outrank the container's. A join needs the same type both ways, and a line for each line.
    """
    job = get(server, "/execution-parameters").json | job
    limit, is_single = job["MaxPayloadInMB"] * MB, job["BatchStrategy"] == "SINGLE_RECORD"
    assert job["MaxConcurrentTransforms"] * limit <= 100 * MB
    calls, size = [[]], 0
    for line in file.removesuffix(b"\n").split(b"\n"):
        if calls[-1] and (is_single or size + len(line) >= limit):
            calls, size = [*calls, []], 0
        calls[-1].append(line)
        size += len(line) + 1

    def joined(lines):
        body = b"".join(line + b"\n" for line in lines)
        assert len(body) <= limit
        answer = _within(600, server, body, "/invocations", {"Content-Type": content_type, "Accept": content_type})
        assert answer.status == 200, answer.body
        return list(zip(lines, answer.body.removesuffix(b"\n").split(b"\n"), strict=True))

    with ThreadPoolExecutor(job["MaxConcurrentTransforms"]) as pool:
        return [pair for some in pool.map(joined, calls) for pair in some]


def batch_predict(server, route, instances):
    """Vertex AI's batch prediction. It returns the predictions, and the instances of the calls that failed."""
    predictions, failed = [], []
    for start in range(0, len(instances), 64):
        answer = call(server, {"instances": (some := instances[start : start + 64])}, route)
        if answer.status == 200:
            assert len(answer.json["predictions"]) == len(some)
            predictions += answer.json["predictions"]
        else:
            failed += some
    return predictions, failed


def score(server, body):
    """An Azure ML managed endpoint. It turns every status but 200 into 424."""
    answer = _within(60, server, json.dumps(body).encode(), "/score", {"Content-Type": "application/json"})
    if answer.status == 200:
        return answer
    return Answer(424, {"ms-azureml-model-error-statuscode": str(answer.status)}, answer.body)
