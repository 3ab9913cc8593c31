"""/docs.json lists the real routes, with the loaded task's schema and examples that work."""

import jsonschema
import pytest
from jsonschema import Draft202012Validator

from tests.helpers.api_document import tried_examples
from tests.helpers.servers import call, get

TOKENS = {"/tokenize", "/detokenize"}
CHATS = {
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
    "/v1/responses/input_tokens",
}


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
        ("classifier", TOKENS),
        ("embedder", {*TOKENS, "/embed", "/v1/embeddings", "/v2/embed"}),
        ("chat_server", {*TOKENS, *CHATS, "/v1/completions"}),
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
    for parameters, valid in [
        ({"top_k": 2}, True),
        ({"top_k": -1}, False),
        ({"function_to_apply": "sigmoid"}, True),
        ({"function_to_apply": "cube"}, False),
    ]:
        asked = {"inputs": ["a"], "parameters": parameters}
        assert (schema.is_valid(asked), call(classifier, asked).status) == (valid, 200 if valid else 400)


def test_the_schema_allows_a_tasks_other_forms(classifier):
    body = get(classifier, "/docs.json").json["paths"]["/"]["post"]["requestBody"]["content"]["application/json"]
    jsonschema.validate({"inputs": {"text": "a", "text_pair": "b"}}, body["schema"])
