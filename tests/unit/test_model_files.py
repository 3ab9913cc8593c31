"""These test which of a repository's files are downloaded, and which are taken for custom code."""

import os

import pytest

from tests.support import eventually
from tiffin.config.settings import Settings
from tiffin.hub import progress
from tiffin.hub.custom import find_custom_code
from tiffin.hub.files import has_weights, needed_files


@pytest.mark.parametrize(
    ("name", "source", "found"),
    [
        ("inference.py", "output_fn = 'out.txt'\nif __name__ == '__main__':\n    input_fn = input()", False),
        ("inference.py", "from torch import *", False),
        ("code/inference.py", "from serving import *", True),
    ],
)
def test_a_demonstration_is_not_taken_for_hooks(tmp_path, name, source, found):
    (tmp_path / "code").mkdir()
    (tmp_path / name).write_text(source)
    assert bool(find_custom_code(tmp_path, Settings())) == found


def test_progress_is_logged_in_megabytes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tiffin.system.progress._INTERVAL_SECONDS", 0.01)
    caplog.set_level("INFO", "tiffin")
    (tmp_path / "earlier").write_bytes(os.urandom(10**6))
    with progress.logged_progress(tmp_path, 5 * 10**6):
        (tmp_path / "part").write_bytes(os.urandom(2 * 10**6))
        eventually(lambda: "Downloaded 2 of 5 MB" in caplog.text)


def test_each_folder_keeps_one_format_of_its_weights():
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
    needed = [*shards, "2_Dense/pytorch_model.bin", "sentencepiece.bpe.model", "README.md"]
    unneeded = ["pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin", "model.fp16.safetensors"]
    unneeded += ["checkpoint-500/model.safetensors", "training_args.bin", "rust_model.ot", ".gitattributes"]
    assert needed_files(needed + unneeded, "pytorch") == sorted(needed)


def test_a_compiled_repository_is_downloaded_whole():
    traced = needed_files(["config.json", "model.neuron", "photo.png"], "pytorch")
    assert traced == ["config.json", "model.neuron"] and has_weights(traced)
    language = ["checkpoint/weights/tp0_sharded_checkpoint.safetensors", "model.pt", "neuron_config.json"]
    assert needed_files([".gitattributes", *language], "pytorch") == language
