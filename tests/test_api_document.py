"""/docs.json: the real routes, with the loaded task's schema and examples that work."""

import jsonschema
import pytest
from jsonschema import Draft202012Validator

from tests.in_process import front
from tests.support import GPT2, MINILM, NER, SQUAD, T5, call, get
from tiffin.runner import registry

FITTING = ["For this model"]


def tried_examples(server):
    """Sends each example that is offered for this model, and returns their paths."""
    document, tried = get(server, "/docs.json").json, set()
    for path, methods in document["paths"].items():
        operation = methods.get("post", {})
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        if operation.get("tags") == FITTING and "example" in body:
            Draft202012Validator.check_schema(body["schema"])
            jsonschema.validate(body["example"], body["schema"] | {"components": document["components"]})
            answer = call(server, body["example"], path)
            assert answer.status == 200, (path, answer.body)
            tried.add(path)
    return tried - {"/predict"}


def test_the_document_has_each_route_with_its_body(classifier):
    paths = get(classifier, "/docs.json").json["paths"]
    assert all(operation["summary"] for methods in paths.values() for operation in methods.values())
    assert {"/", "/v1/batches/{id}", "/models/{id}", "/livez"} <= paths.keys()
    assert [path for path, each in paths.items() if "requestBody" not in each.get("post", {"requestBody": 1})] == [
        "/v1/batches/{id}/cancel"
    ]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("classifier", {"/tokenize"}),
        ("embedder", {"/tokenize", "/embed", "/v1/embeddings"}),
        ("chat_server", {"/v1/chat/completions", "/v1/completions"}),
        ("transcriber", set()),
        ("image_classifier", set()),
    ],
)
def test_the_routes_for_this_model_have_working_examples(request, name, more):
    assert tried_examples(request.getfixturevalue(name)) == {"/", *more}


def test_each_loaded_model_of_several_has_its_own_path(several):
    for name in ("embedder", "reranker", "chat"):
        assert get(several, f"/info?model={name}").json["model_id"] == name
    assert tried_examples(several) >= {"/", "/models/reranker", "/models/chat", "/v1/rerank", "/v1/chat/completions"}
    assert get(several, "/info?model=another").status == 404


def test_the_schema_has_the_tasks_own_parameters_and_their_limits(classifier):
    body = get(classifier, "/docs.json").json["paths"]["/"]["post"]["requestBody"]["content"]["application/json"]
    schema = Draft202012Validator(body["schema"])
    for parameters in ({"top_k": 2}, {"top_k": -1}, {"function_to_apply": "sigmoid"}, {"function_to_apply": "cube"}):
        asked = {"inputs": ["a"], "parameters": parameters}
        assert schema.is_valid(asked) == (call(classifier, asked).status == 200)


def test_the_schema_allows_a_tasks_other_forms(classifier):
    body = get(classifier, "/docs.json").json["paths"]["/"]["post"]["requestBody"]["content"]["application/json"]
    jsonschema.validate({"inputs": {"text": "a", "text_pair": "b"}}, body["schema"])


def test_each_handler_that_takes_parameters_declares_them():
    assert {each.__name__ for each in registry._handlers() if not each.parameters} == {"AnyPipeline", "Upscaling"}


TINY = ["tapas", "vits", "clip", "segformer", "vilt", "blip_captions", "sound_classifier", "swin2sr", "llava"]
REAL = [(NER,), (SQUAD,), (GPT2,), (T5, "summarization"), (T5, "translation"), (MINILM, "sentence-similarity")]


@pytest.mark.slow
@pytest.mark.parametrize("model", [*TINY, *REAL, ("cross-encoder/ms-marco-MiniLM-L6-v2",)], ids=str)
def test_other_tasks_examples_work(loaded, tiny, model):
    with front(loaded(tiny(model)) if isinstance(model, str) else loaded(*model)) as server:
        assert "/" in tried_examples(server)
