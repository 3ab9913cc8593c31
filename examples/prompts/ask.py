"""Sends five questions 0.2 s apart to a server that was started with env/prompts.env.

Usage: python examples/prompts/ask.py [URL]
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

QUESTIONS = [
    ("Why is the sky blue", "briefly", "teacher", "casual"),
    ("How does bread rise", "in detail", "baker", "friendly"),
    ("What is a prime number", "simply", "mathematician", "formal"),
    ("Why do tides turn", "briefly", "sailor", "dry"),
    ("How do bees make honey", "step by step", "beekeeper", "cheerful"),
]


def ask(url: str, values: tuple[str, ...]) -> str:
    body = dict(zip(("question", "depth_level", "persona", "tone"), values, strict=True))
    with urllib.request.urlopen(f"{url}/v2/models/invoke_model/infer", json.dumps(body).encode()) as response:
        reply = json.load(response)
    return f"{reply['question']} (in a batch of {response.headers['X-Batch-Size']}): {reply['output']['answer']!r}"


def main(url: str = "http://localhost:3000") -> None:
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        answers = []
        for values in QUESTIONS:
            answers.append(pool.submit(ask, url, values))
            time.sleep(0.2)
        for answer in answers:
            print(answer.result())


if __name__ == "__main__":
    main(*sys.argv[1:])
