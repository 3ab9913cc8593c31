"""LangChain, InferenceClient and BentoML's client call real servers."""

from typing import Literal

import bentoml
import pytest
import yaml
from huggingface_hub import InferenceClient
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from tests.helpers.completions import user
from tests.helpers.files import MEDIA
from tests.helpers.servers import KEY
from tests.support import MINILM, SST2, close_to

QUESTION = "What is the capital of Italy?"


@pytest.fixture
def chat(several):
    return ChatOpenAI(model="chat", base_url=several.url + "/v1", api_key=KEY, temperature=0, max_tokens=40)


@tool
def weather(city: Literal["Oslo", "Pune"]) -> str:
    """Today's weather in a city."""
    return f"It rains in {city}."


def test_langchain_chats_whole_streamed_and_many_at_once(chat, smol_reference):
    wanted = smol_reference.text(user(QUESTION), 40)
    answer = chat.invoke(QUESTION)
    assert answer.content == wanted and answer.usage_metadata["output_tokens"] > 1
    assert "".join(piece.content for piece in chat.stream(QUESTION)) == wanted
    assert [each.content for each in chat.batch([QUESTION] * 3)] == [wanted] * 3


def test_langchain_calls_a_tool_and_reads_its_result(chat):
    asked, forced = HumanMessage("How is the weather in Oslo?"), chat.bind_tools([weather], tool_choice="any")
    first, *pieces = forced.stream([asked])
    called = forced.invoke([asked])
    assert [(each["name"], each["args"]) for each in called.tool_calls] == [("weather", {"city": "Oslo"})]
    assert sum(pieces, first).tool_calls[0]["args"] == {"city": "Oslo"}
    history = [asked, called, weather.invoke(called.tool_calls[0])]
    answer = chat.bind_tools([weather], tool_choice="none").invoke(history)
    assert answer.content and not answer.tool_calls


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(chat, method):
    class Capital(BaseModel):
        city: Literal["Rome", "Oslo"]

    assert isinstance(chat.with_structured_output(Capital, method=method).invoke(QUESTION), Capital)


def test_langchain_embeds_and_searches(several):
    options = {"base_url": several.url + "/v1", "api_key": KEY, "check_embedding_ctx_length": False}
    embeddings, texts = OpenAIEmbeddings(model="embedder", **options), ["Green tea", "A red bicycle"]
    assert embeddings.embed_documents(texts) == close_to(SentenceTransformer(MINILM, device="cpu").encode(texts))
    assert InMemoryVectorStore.from_texts(texts, embeddings).similarity_search("a bike", 1)[0].page_content == texts[1]


def test_bentomls_client_sends_texts_parameters_and_files(classifier, transcriber, tmp_path):
    library = pipeline("text-classification", SST2, device="cpu")
    (rows := tmp_path / "rows.csv").write_text("inputs\nLovely\nAwful\n")
    with bentoml.SyncHTTPClient(classifier.url) as client:
        assert client.predict("Lovely") == close_to(library("Lovely"))
        assert client.predict(inputs=["Awful"], parameters={"top_k": 2}) == close_to(library(["Awful"], top_k=2))
        assert client.predict_file(rows, None) == close_to(library(["Lovely", "Awful"]))
        with pytest.raises(bentoml.exceptions.BentoMLException, match="unknown parameter 'colour'"):
            client.predict("a", {"colour": 1})
    with bentoml.SyncHTTPClient(transcriber.url, timeout=120) as client:
        heard = client.predict_file(MEDIA / "welcome.wav", {"return_timestamps": True})
    assert "new office" in heard["chunks"][-1]["text"]


def test_bentomls_client_sends_the_key(several):
    with bentoml.SyncHTTPClient(several.url, token=KEY, timeout=600) as client:
        assert len(client.predict("Green tea")["embeddings"]) == 384


def test_the_bento_declares_the_same_calls_for_bentocloud(bento):
    routes = yaml.safe_load((bento / "bento.yaml").read_text())["schema"]["routes"]
    assert [(each["name"], each["route"]) for each in routes] == [("predict", "/predict"), ("predict_file", "/predict")]
    assert routes[1]["input"]["properties"]["inputs"]["type"] == "file"


def test_classes_and_vectors(classifier, embedder):
    labels = InferenceClient(classifier.url).text_classification("I love it")
    assert [each.label for each in labels] == ["POSITIVE", "NEGATIVE"]
    client = InferenceClient(embedder.url)
    wanted = SentenceTransformer(MINILM, device="cpu").encode(["tea", "rain"]).tolist()
    assert client.feature_extraction("tea", normalize=True, truncate=True).tolist() == close_to(wanted[0])
    assert client.feature_extraction("tea", dimensions=8).shape == (8,)
    cosine = sum(one * other for one, other in zip(*wanted, strict=True))
    assert client.sentence_similarity("tea", ["tea", "rain"]) == close_to([1.0, cosine])
