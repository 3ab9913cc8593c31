"""Answers a question from a file of notes: hybrid search in Qdrant, a reranker and a chat, from one server.

TIFFIN_MODELS=examples/retrieval/models.yaml make serve
python examples/retrieval/ask.py "Where can I leave my bike?"    # needs `pip install openai qdrant-client`
"""

import argparse
import os
import re
from pathlib import Path

from openai import OpenAI
from qdrant_client import QdrantClient, models

NEAREST = 5
KEPT = 1  # A model this small mixes up several passages.


def vectors(client: OpenAI, texts: list[str], input_type: str) -> list[dict]:
    """Returns each text's dense vector, which finds its meaning, and its sparse one, which finds its very words."""
    dense = client.embeddings.create(model="embedder", input=texts, extra_body={"input_type": input_type}).data
    body = {"inputs": texts, "parameters": {"input_type": input_type}}
    sparse = client.post(str(client.base_url.join("../models/sparse")), body=body, cast_to=object)["embeddings"]
    return [
        {"dense": one.embedding, "sparse": models.SparseVector(**other)}
        for one, other in zip(dense, sparse, strict=True)
    ]


def indexed(client: OpenAI, passages: list[str]) -> QdrantClient:
    """Stores the passages in this process's memory. QdrantClient takes a folder or a server's URL just as well."""
    stored, database = vectors(client, passages, "document"), QdrantClient(":memory:")
    dense = models.VectorParams(size=len(stored[0]["dense"]), distance=models.Distance.COSINE)
    database.create_collection("notes", {"dense": dense}, sparse_vectors_config={"sparse": models.SparseVectorParams()})
    points = [models.PointStruct(id=at, vector=stored[at], payload={"text": text}) for at, text in enumerate(passages)]
    database.upsert("notes", points)
    return database


def nearest(client: OpenAI, database: QdrantClient, question: str) -> list[str]:
    """Picks passages quickly and roughly. It searches by each vector, and fuses the two lists by their ranks."""
    (query,) = vectors(client, [question], "query")
    searches = [models.Prefetch(query=vector, using=name, limit=NEAREST) for name, vector in query.items()]
    fusion = models.FusionQuery(fusion=models.Fusion.RRF)
    found = database.query_points("notes", prefetch=searches, query=fusion, limit=NEAREST)
    return [point.payload["text"] for point in found.points]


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
    found = nearest(client, indexed(client, passages), arguments.question)
    sources = reranked(client, arguments.question, found)
    print_answer(client, arguments.question, sources)
    for source in sources:
        print("Source:", source)


if __name__ == "__main__":
    main()
