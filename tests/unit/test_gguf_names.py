"""A name picks one GGUF file, as llama.cpp's `-hf` does."""

import pytest

from tiffin.errors import StartupError
from tiffin.hub.gguf import pick_gguf, shards_of, split_quantization

REPOSITORY = [
    "README.md", "config.json", "Tea-Q4_K_M.gguf", "Tea-Q4_K.gguf", "Tea-IQ4_XS.gguf", "Tea-BF16.gguf", "tea.f16.gguf",
    "mmproj-F16.gguf", "Q8_0/Tea-Q8_0-00002-of-00002.gguf", "Q8_0/Tea-Q8_0-00001-of-00002.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("names", "quantization", "file"),
    [
        (REPOSITORY, "", "Tea-Q4_K_M.gguf"),
        (REPOSITORY, "q4_k", "Tea-Q4_K.gguf"),
        (REPOSITORY, "F16", "tea.f16.gguf"),
        (REPOSITORY, "Q8_0", "Q8_0/Tea-Q8_0-00001-of-00002.gguf"),
        (["any.gguf", "mmproj.gguf"], "", "any.gguf"),
        ([*REPOSITORY, "model.safetensors"], "", None),
        ([*REPOSITORY, "model.safetensors"], "BF16", "Tea-BF16.gguf"),
    ],
)
def test_the_file_is_picked(names, quantization, file):
    assert pick_gguf(names, quantization, "acme/tea") == file


@pytest.mark.parametrize(
    ("names", "quantization", "words"),
    [
        (REPOSITORY, "Q4_XS", "no GGUF file for Q4_XS.*Tea-IQ4_XS.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], "Q8_0", "several GGUF files.*a-Q8_0.gguf, b-Q8_0.gguf"),
        (["a-Q8_0.gguf", "a-Q2_K.gguf"], "", "several GGUF files"),
        (["model.safetensors"], "Q8_0", "has no GGUF file"),
    ],
)
def test_an_unclear_name_lists_the_files(names, quantization, words):
    with pytest.raises(StartupError, match=words):
        pick_gguf(names, quantization, "acme/tea")


def test_a_quantization_follows_a_colon_unless_that_is_a_path(tmp_path):
    (folder := tmp_path / "run:7").mkdir()
    assert split_quantization("acme/tea:Q4_K_M") == ("acme/tea", "Q4_K_M")
    assert split_quantization(str(folder)) == (str(folder), "")
    assert shards_of("a-00002-of-00002.gguf") == ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]
