"""TIFFIN_MODELS gives each model a name and its settings."""

import pytest

from tiffin.config.catalog import read_catalog
from tiffin.config.settings import Settings, offline_settings, read_settings
from tiffin.errors import StartupError


def from_file(tmp_path, text, encoding="utf-8", **settings):
    (path := tmp_path / "models.yaml").write_bytes(text.encode(encoding))
    return read_catalog(Settings(tiffin_models=str(path), **settings))


def test_ids_share_the_environment_but_not_the_main_models_task(monkeypatch):
    monkeypatch.setenv("TIFFIN_MODELS", " a/b, c ,,a/b,")
    monkeypatch.setenv("HF_TASK", "fill-mask")
    monkeypatch.setenv("HF_TOKEN", "secret")

    def summary():
        return [(name, x.hf_model_id, x.hf_task, x.token) for name, x in read_catalog(Settings()).items()]

    assert summary() == [("a/b", "a/b", "fill-mask", "secret"), ("c", "c", "fill-mask", "secret")]
    monkeypatch.setenv("HF_MODEL_ID", "c")
    assert summary() == [("c", "c", "fill-mask", "secret"), ("a/b", "a/b", None, "secret")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_each_model_a_name_and_settings(tmp_path, encoding):
    text = "a/b:\r\nshort: c/d\r\nmine:\r\n  HF_MODEL_DIR: /m\r\n  hf_device: 1\r\n  HF_TRUST_REMOTE_CODE: yes\r\n"
    found = from_file(tmp_path, text, encoding, hf_device="auto", hf_device_map="auto")
    assert [(name, each.hf_model_id) for name, each in found.items()] == [
        ("a/b",) * 2,
        ("short", "c/d"),
        ("mine", None),
    ]
    mine = found["mine"]
    assert (str(mine.hf_model_dir), mine.hf_device, mine.hf_device_map, mine.hf_trust_remote_code) == (
        "/m",
        "cuda:1",
        None,
        True,
    )
    assert (found["short"].hf_device_map, found["short"].hf_trust_remote_code) == ("auto", False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must list ids"),
        ("a: [b]", "a must have an id"),
        ("a: {PORT: 1}", "a cannot set 'PORT'"),
        ("a: {TIFFIN_MAX_BATCH_SIZE: 0}", "a: TIFFIN_MAX_BATCH_SIZE='0' is not valid"),
        ("a:\na:", "'a' is given twice"),
        ("a:\n  HF_TOKEN: hf_secret: x", "line 2: mapping values"),
        ("main: {HF_TASK: fill-mask}", "the environment already sets up"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        from_file(tmp_path, text, hf_model_id="main")
    assert "hf_secret" not in str(caught.value)


def test_offline_work_reads_none_of_a_servers_variables(monkeypatch):
    for name, value in {"TIMEOUT": "30s", "TIFFIN_MODELS": "a", "UNLOAD_IDLE": "1"}.items():
        monkeypatch.setenv(name, value)
    own = offline_settings()
    assert (own.timeout, own.tiffin_models, own.unload_idle) == (0, None, False)


def test_a_key_that_is_not_valid_is_not_shown(monkeypatch):
    monkeypatch.setenv("TIFFIN_API_KEY", "sesame é")
    with pytest.raises(StartupError, match=r"^TIFFIN_API_KEY is not valid"):
        read_settings()
