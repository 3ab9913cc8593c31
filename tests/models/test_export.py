"""The ONNX export is made once and checked, and its failure never stops the serving."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.servers import ROOT
from tests.helpers import tiny_models
from tests.helpers.damage import zero_second_half
from tests.support import Loaded, close_to
from tiffin.config.settings import Settings
from tiffin.engines.exports import cache
from tiffin.engines.exports import main as export
from tiffin.engines.model import ModelSource, Recipe
from tiffin.errors import StartupError

RECIPE = Recipe("transformers", "AutoModelForSequenceClassification")


@pytest.fixture(scope="module")
def finished_export(tiny_classifier, tmp_path_factory):
    settings = Settings(tiffin_cache_dir=tmp_path_factory.mktemp("cache"))
    with cache.exported(ModelSource(tiny_classifier, "cpu", 1, settings), RECIPE, "onnx") as folder:
        return folder


@pytest.fixture
def exports(monkeypatch, finished_export):
    """Lists the folders that were exported to. Each gets a copy of one real export, to save time."""
    folders = []

    def copy_export(_source, _recipe, _kind, folder):
        folders.append(folder)
        shutil.copytree(finished_export, folder, dirs_exist_ok=True)
        return {}

    monkeypatch.setattr(cache, "_run_exporter", copy_export)
    return folders


def test_workers_export_once_and_a_copy_of_the_model_reuses_it(tiny_classifier, tmp_path, exports):
    copy = shutil.copytree(tiny_classifier, tmp_path / "copy")
    with ThreadPoolExecutor(3) as pool:
        started = list(pool.map(lambda folder: Loaded(folder, tiffin_cache_dir=tmp_path), [tiny_classifier, copy] * 2))
    assert {model.info["engine"] for model in started} == {"onnx"}
    assert len(exports) == 1


def test_new_weights_or_libraries_are_exported_again(tmp_path, exports, monkeypatch):
    for seed in (0, 1):
        Loaded(
            tiny_models.save(tmp_path / "model", "BertForSequenceClassification", seed=seed), tiffin_cache_dir=tmp_path
        )
    monkeypatch.setattr(cache, "version", lambda _: "99")
    Loaded(tmp_path / "model", tiffin_cache_dir=tmp_path)
    assert len(exports) == 3


def test_an_unwritable_cache_still_gives_the_tuned_path(tiny_classifier, tmp_path, exports):
    (tmp_path / "file").touch()
    model = Loaded(tiny_classifier, tiffin_cache_dir=tmp_path / "file")
    assert model.info["engine"] == "onnx"
    assert not exports[0].exists()
    assert model.ask("fine") == close_to(Loaded(tiny_classifier, tiffin_engine="torch").ask("fine"))


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json", cache.VERDICT])
def test_a_damaged_export_is_made_again(tiny_classifier, tmp_path, exports, caplog, name):
    wanted = Loaded(tiny_classifier, tiffin_cache_dir=tmp_path).ask("fine")
    zero_second_half(next(tmp_path.rglob(name)))
    for _ in range(2):
        model = Loaded(tiny_classifier, tiffin_cache_dir=tmp_path)
        assert (model.info["engine"], model.ask("fine"), len(exports)) == ("onnx", wanted, 2)
    assert caplog.text.count(f"{name} is damaged") == 1


def test_a_damaged_baked_export_gives_way_to_one_in_the_cache(tiny_classifier, tmp_path, exports):
    folder = shutil.copytree(tiny_classifier, tmp_path / "model")
    Loaded(folder, tiffin_cache_dir=folder / cache.BAKED_CACHE)
    wanted = Loaded(folder, tiffin_cache_dir=tmp_path / "cache").ask("fine")
    assert len(exports) == 1
    zero_second_half(next(folder.rglob("model.onnx.data")))
    assert Loaded(folder, tiffin_cache_dir=tmp_path / "cache").ask("fine") == wanted
    assert exports[1].is_relative_to(tmp_path / "cache")


@pytest.mark.parametrize(
    ("program", "seconds", "reason"),
    [("exec sleep 60", 0.01, "took more than"), ("kill -9 $$", 60, "killed, probably for lack of memory")],
)
def test_an_export_that_was_stopped_is_tried_again(
    tiny_classifier, tmp_path, monkeypatch, request, program, seconds, reason
):
    with monkeypatch.context() as stopping:
        stopping.setattr(cache, "EXPORT_TIMEOUT_SECONDS", seconds)
        stopping.setattr(cache.child, "command", lambda *_: ["sh", "-c", program])
        info = Loaded(tiny_classifier, tiffin_cache_dir=tmp_path).info
        assert info["engine"] == "torch" and reason in info["engine_reason"]
        with pytest.raises(StartupError, match=f"TIFFIN_ENGINE=onnx .* {reason}"):
            Loaded(tiny_classifier, tiffin_cache_dir=tmp_path, tiffin_engine="onnx")
    request.getfixturevalue("exports")
    assert Loaded(tiny_classifier, tiffin_cache_dir=tmp_path).info["engine"] == "onnx"


def test_an_export_that_is_always_stopped_is_tried_ever_more_rarely(tiny_classifier, tmp_path, monkeypatch):
    tries = []
    monkeypatch.setattr(cache, "_run_exporter", lambda *_: tries.append(1) or {"interruption": "it took too long"})

    def start(hours_later=0, **settings):
        for record in tmp_path.glob("*/*.interrupted"):
            os.utime(record, (0, record.stat().st_mtime - hours_later * 3600))
        source = ModelSource(tiny_classifier, "cpu", 1, Settings(tiffin_cache_dir=tmp_path, **settings))
        with pytest.raises(cache.NoExport, match="it took too long"), cache.exported(source, RECIPE, "onnx"):
            pass
        return len(tries)

    assert [start(hours) for hours in (0, 0, 0, 23, 2, 47, 2)] == [1, 2, 2, 2, 3, 3, 4]
    assert start(tiffin_engine="onnx") == 5


def test_a_model_with_long_inputs_is_left_to_torch_and_that_is_remembered(tmp_path, monkeypatch):
    folder = tiny_models.save(tmp_path / "model", "BertForSequenceClassification", max_position_embeddings=8192)
    for exporter in (export._verdict, None):
        monkeypatch.setattr(cache, "_run_exporter", exporter)
        info = Loaded(folder, tiffin_cache_dir=tmp_path).info
        assert info["engine"] == "torch" and "more than 2048 tokens" in info["engine_reason"]


@pytest.mark.slow
def test_a_graph_that_is_wrong_only_at_the_longest_length_is_rejected(tiny_classifier, tmp_path, monkeypatch):
    real = export.open_torch

    def open_with_hidden_branch(*arguments, **options):
        def bump(_module, inputs, output):
            hidden = not torch.compiler.is_exporting() and inputs[0].shape[1] == 512
            return output + torch.arange(32) if hidden else output

        encoder = real(*arguments, **options)
        encoder.network.model.bert.embeddings.word_embeddings.register_forward_hook(bump)
        return encoder

    monkeypatch.setattr(export, "open_torch", open_with_hidden_branch)
    folder = tiny_models.save(tmp_path / "model", "BertForSequenceClassification", max_position_embeddings=512)
    verdict = export._verdict(ModelSource(folder, "cpu", 1, Settings()), RECIPE, "onnx", tmp_path)
    assert verdict == {"failure": "the ONNX export's answers differ from torch's"}


def test_a_cached_export_loads_without_torch_or_bentoml(tiny_classifier, finished_export):
    settings = f"Settings(hf_model_id={str(tiny_classifier)!r}, tiffin_cache_dir={str(finished_export.parents[1])!r})"
    program = f"""
import sys
from tiffin.runner.load import load_handler
from tiffin.config.settings import Settings
engine = load_handler({settings})[1]["engine"]
print(engine, *{{"torch", "transformers", "bentoml", "handlers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split() == ["onnx"]
