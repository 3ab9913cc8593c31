"""Measures the memory of an embedding model's first start, and then of one text that fills its context.

Usage: python -m benchmarks.first_start [MODEL]
"""

import sys
import tempfile
from itertools import islice

import orjson

from benchmarks.long_inputs import measure, peak_memory
from benchmarks.servers import Server
from benchmarks.tables import row
from tiffin.samples.texts import distinct_texts


def main(model: str = "ibm-granite/granite-embedding-small-english-r2") -> None:
    row("Work", "Seconds", "Resident MB of all processes, at the peak", header=True)
    with tempfile.TemporaryDirectory() as empty, Server({"HF_MODEL_ID": model, "TIFFIN_CACHE_DIR": empty}) as server:
        seconds, peak = peak_memory(server, server.wait_until_ready)
        row("The first start", f"{seconds:.0f}", f"{peak / 1e6:.0f}")
        info = orjson.loads(server.get("/info"))
        prose = " ".join(islice(distinct_texts(0), info["max_input_length"] // 8))
        seconds, peak = measure(server, orjson.dumps({"inputs": prose, "parameters": {"truncation": True}}))
        row(f"{info['max_input_length']} tokens, with {info['engine']}", f"{seconds:.1f}", f"{peak / 1e6:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
