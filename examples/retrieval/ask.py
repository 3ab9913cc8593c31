"""Answers a question from a file of notes: it embeds, reranks and chats through one server.

TIFFIN_MODELS=examples/retrieval/models.yaml make serve
python examples/retrieval/ask.py "Where can I leave my bike?"    # needs `pip install openai`
"""

import argparse
import os
import re
from pathlib import Path

from openai import OpenAI

NEAREST = 5
KEPT = 1  # A model this small mixes up several passages.


def nearest(client: OpenAI, question: str, passages: list[str]) -> list[str]:
    """Picks passages quickly and roughly, by their embeddings. A real app would store the passages' vectors."""
    embedded = client.embeddings.create(model="embedder", input=[question, *passages], extra_body={"normalize": True})
    query, *vectors = (each.embedding for each in embedded.data)
    cosines = [sum(one * other for one, other in zip(query, vector, strict=True)) for vector in vectors]
    return [passage for _, passage in sorted(zip(cosines, passages, strict=True), reverse=True)[:NEAREST]]


def reranked(client: OpenAI, question: str, passages: list[str]) -> list[str]:
    """Picks passages more slowly and more accurately, since the model reads each one beside the question."""
    body = {"model": "reranker", "query": question, "documents": passages, "top_n": KEPT}
    return [passages[each["index"]] for each in client.post("/rerank", body=body, cast_to=object)["results"]]


def print_answer(client: OpenAI, question: str, passages: list[str]) -> None:
    prompt = "Notes:\n" + "\n".join(passages) + f"\n\nAnswer in one sentence, from the notes: {question}"
    messages = [{"role": "user", "content": prompt}]
    stream = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=60, stream=True)
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("--notes", type=Path, default=Path(__file__).with_name("notes.txt"), help="UTF-8 paragraphs")
    parser.add_argument("--url", default="http://localhost:3000")
    arguments = parser.parse_args()

    client = OpenAI(base_url=f"{arguments.url.rstrip('/')}/v1", api_key=os.environ.get("TIFFIN_API_KEY") or "unused")
    paragraphs = re.split(r"\n\s*\n", arguments.notes.read_text(encoding="utf-8-sig"))
    passages = [" ".join(paragraph.split()) for paragraph in paragraphs if paragraph.strip()]
    if not passages:
        parser.error(f"{arguments.notes} has no text")
    sources = reranked(client, arguments.question, nearest(client, arguments.question, passages))
    print_answer(client, arguments.question, sources)
    for source in sources:
        print("Source:", source)


if __name__ == "__main__":
    main()
