"""`LLM` and `tiffin batch` give each kind of vector."""

import json

import pytest
import sentence_transformers as st
from PIL import Image

from tests.helpers import sentence_models
from tests.support import TEXTS, close_to
from tiffin import LLM

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_exports(monkeypatch):
    monkeypatch.setenv("TIFFIN_ENGINE", "torch")


def rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_sparse_vectors(tmp_path, batch):
    folder, texts = sentence_models.build("inference_free", tmp_path / "sparse"), TEXTS[:2]
    vectors = (each.coalesce() for each in st.SparseEncoder(folder, device="cpu").encode_query(texts))
    wanted = close_to([{"indices": each.indices()[0], "values": each.values()} for each in vectors])
    llm = LLM(folder)
    assert [vars(each.outputs) for each in llm.embed_sparse(texts, input_type="query")] == wanted
    with pytest.raises(ValueError, match=r"LLM\.embed_sparse"):
        llm.embed(texts)
    (tmp_path / "in.txt").write_text("\n".join(texts))
    assert batch("in.txt", "out.jsonl", "--parameters", '{"input_type": "query"}', model=folder)[0] == 0
    assert [row["output"]["embeddings"] for row in rows(tmp_path / "out.jsonl")] == wanted


def test_token_vectors_and_scores(tmp_path):
    folder, texts = sentence_models.build("pylate", tmp_path), TEXTS[:2]
    llm, reference = LLM(folder), st.MultiVectorEncoder(folder, device="cpu")
    query, documents = reference.encode_query(["tea"]), reference.encode_document(texts)
    assert [each.outputs.data.tolist() for each in llm.encode(texts)] == close_to(documents)
    assert llm.encode("tea", input_type="query")[0].outputs.data.tolist() == close_to(query[0])
    assert [each.outputs.score for each in llm.score("tea", texts)] == close_to(
        reference.similarity(query, documents)[0]
    )
    with pytest.raises(ValueError, match="truncate_prompt_tokens=-1"):
        llm.score(TEXTS[1], texts)


def test_photos(tmp_path, batch):
    folder, photos = sentence_models.build("clip", tmp_path / "clip"), tmp_path / "photos"
    photos.mkdir()
    (image := Image.effect_noise((40, 50), 60).convert("RGB")).save(photos / "a.png")
    (photos / "b.jpg").write_bytes(b"no image")
    reference = st.SentenceTransformer(folder, device="cpu")
    picture, text = (reference.encode(each, normalize_embeddings=True) for each in (image, "tea"))
    llm = LLM(folder)
    outputs = llm.embed([image, "tea", {"multi_modal_data": {"image": image}}, photos / "a.png"], normalize=True)
    assert [each.outputs.embedding for each in outputs] == close_to([picture, text, picture, picture])
    with pytest.raises(ValueError, match=r"prompt 1: .* not an image"):
        llm.embed(["tea", photos / "b.jpg"])

    batch("photos", "out.jsonl", "--parameters", '{"normalize": true}', model=folder)
    good, bad = rows(tmp_path / "out.jsonl")
    assert good["output"] == close_to({"embeddings": picture}) and "not an image" in bad["error"]
    (tmp_path / "paths.csv").write_text("image,text\nphotos/a.png,\n")
    batch("paths.csv", "paths.jsonl", "--column", "image", model=folder)
    assert "Paths and URLs are never opened" in rows(tmp_path / "paths.jsonl")[0]["error"]
