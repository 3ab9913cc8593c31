"""Distinct English texts of mixed length, from the documentation that ships with Python."""

import functools
import random
import re
from collections.abc import Iterator
from pydoc_data.topics import topics


@functools.cache
def prose() -> str:
    paragraphs = (p for topic in topics.values() for p in topic.split("\n\n") if re.match(r"[A-Z].*\.$", p, re.DOTALL))
    return " ".join(" ".join(dict.fromkeys(paragraphs)).split())


def distinct_texts(seed: int) -> Iterator[str]:
    """Yields runs of prose that are as long as its sentences, about 28 tokens on average."""
    lengths = [count for sentence in re.split(r"(?<=\.) ", prose()) if 3 <= (count := len(sentence.split())) <= 80]
    words = prose().split()
    rng = random.Random(seed)
    seen = set()
    while True:
        length = rng.choice(lengths)
        start = rng.randrange(len(words) - length)
        text = " ".join(words[start : start + length])
        if text not in seen:
            seen.add(text)
            yield text
