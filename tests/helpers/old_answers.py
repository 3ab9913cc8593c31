"""Asks transformers 4.57's pipelines. This file is also the script that runs there."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def old_answers(task, model, cases, **settings):
    """Calls the pipeline with each case's inputs and parameters, as the toolkit would."""
    from benchmarks.old_library import old_python

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((task, str(model), cases, settings)))
        done = subprocess.run([old_python(), "-P", __file__, file.name], capture_output=True, text=True)
        assert not done.returncode, done.stderr[-3000:]
        return pickle.loads(Path(file.name).read_bytes())


if __name__ == "__main__":
    import transformers

    assert transformers.__version__.startswith("4.57.")
    exchange = Path(sys.argv[1])
    task, model, cases, settings = pickle.loads(exchange.read_bytes())
    answer = transformers.pipeline(task, model, device="cpu", **settings)
    answer.get_answer = lambda *_: None  # 4.57 adds up the scores of equal answers, and the toolkit's 4.51 does not.
    results = [answer(**inputs, **own) if isinstance(inputs, dict) else answer(inputs, **own) for inputs, own in cases]
    exchange.write_bytes(pickle.dumps(results))
