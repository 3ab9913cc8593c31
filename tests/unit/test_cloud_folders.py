"""The model is found in the folder or bucket that a cloud names."""

from types import SimpleNamespace

import pytest
from google.cloud import storage

from tiffin.config.catalog import read_catalog
from tiffin.config.settings import Settings
from tiffin.errors import StartupError
from tiffin.hub.fetch import model_folder


def test_a_name_in_a_bucket_cannot_leave_the_folder(monkeypatch, tmp_path):
    listed = [SimpleNamespace(name="m/../../escape", generation=1, crc32c="")]  # The emulator cannot hold it.
    monkeypatch.setattr(storage, "Client", lambda: SimpleNamespace(list_blobs=lambda *_, **__: listed))
    with pytest.raises(StartupError, match="outside the model's folder"):
        model_folder(Settings(aip_storage_uri="gs://models/m", tiffin_cache_dir=tmp_path))


def test_a_clouds_folder_must_hold_one_model_and_yields_to_a_named_one(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    with pytest.raises(StartupError, match=r"several models \(a, b\)"):
        model_folder(Settings(azureml_model_dir=tmp_path))
    assert model_folder(Settings(azureml_model_dir=tmp_path, hf_model_dir=tmp_path / "b")) == tmp_path / "b"
    assert model_folder(Settings(azureml_model_dir=tmp_path, hf_model_id=str(tmp_path / "a"))) == tmp_path / "a"
    (tmp_path / "pipeline.py").touch()  # Its weights are in those folders.
    assert model_folder(Settings(azureml_model_dir=tmp_path)) == tmp_path
    (tmp_path / "a").rename(tmp_path / "model")
    assert list(read_catalog(Settings(sagemaker_base_dir=tmp_path, tiffin_models="a/b"))) == ["model", "a/b"]
