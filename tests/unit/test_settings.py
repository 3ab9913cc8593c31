"""Variables are read, checked and turned into ports, threads and cores."""

import pytest

from tiffin.config.catalog import read_catalog
from tiffin.config.prompts import read_templates
from tiffin.config.settings import Settings, read_settings, settings_or_defaults
from tiffin.engines.neuron import cores
from tiffin.errors import StartupError
from tiffin.llm.options import with_dtype
from tiffin.serving.launch import presets, read_env_file
from tiffin.system import cpus, memory


@pytest.fixture
def read(monkeypatch):
    monkeypatch.delenv("HF_DEVICE")

    def read_with(**env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return read_settings()

    return read_with


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        *[("HF_TRUST_REMOTE_CODE", word, True) for word in ("y", "YES", "t", "True", "on", "1")],
        *[("HF_TRUST_REMOTE_CODE", word, False) for word in ("n", "No", "f", "false", "OFF", "0", "")],
        ("HF_MODEL_ID", "owner/name\r", "owner/name"),
        ("HF_TASK", "Text-Classification", "text-classification"),
        ("HF_DEVICE", "-1", "cpu"),
        ("HF_DEVICE", "1", "cuda:1"),
        ("HF_DEVICE", "MPS", "mps"),
        ("HF_DEVICE_MAP", "balanced", "balanced"),
        ("HF_DEVICE_MAP", '{"": 0}', {"": 0}),
        ("LOG_LEVEL", "warn", "WARNING"),
        ("PORT", "5000", 5000),
    ],
)
def test_a_variable_is_read(read, name, value, expected):
    assert getattr(read(**{name: value}), name.lower()) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_TRUST_REMOTE_CODE", "maybe"),
        ("HF_FRAMEWORK", "jax"),
        ("HF_DEVICE", "tpu"),
        ("HF_DEVICE_MAP", "{oops"),
        ("WORKERS", "0"),
        ("PORT", "http"),
        ("LOG_LEVEL", "loud"),
        ("TIFFIN_MAX_WAIT_MS", "nan"),
        ("TIFFIN_MAX_BATCH", "8"),
    ],
)
def test_a_bad_variable_is_named_in_one_line_but_does_not_break_an_import(read, name, value):
    with pytest.raises(StartupError, match=f"^{name}[= ][^\n]*$"):
        read(**{name: value})
    assert settings_or_defaults().listen_port == 3000


def test_two_placements_are_refused(read):
    with pytest.raises(StartupError, match="HF_DEVICE or HF_DEVICE_MAP"):
        read(HF_DEVICE="cpu", HF_DEVICE_MAP="auto")


def test_the_variables_that_kubernetes_adds_are_no_mistake(read):
    assert read(TIFFIN_PORT="tcp://127.0.0.1:80", TIFFIN_SERVICE_HOST="127.0.0.1").listen_port == 3000


def test_the_toolkits_token_wins_and_neither_is_shown(read):
    settings = read(HF_TOKEN="secret-1", HF_HUB_TOKEN="secret-2")
    assert settings.token == "secret-2"
    assert "secret-" not in repr(settings)


@pytest.mark.parametrize("preset", presets())
def test_a_preset_holds_only_valid_settings(read, preset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = read_env_file(preset)
    assert env and read(**env).model_fields_set >= {name.lower() for name in env}
    assert bool(read_templates(read(**env).tiffin_prompts)) == ("TIFFIN_PROMPTS" in env)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file_is_read_as_people_save_it(tmp_path, encoding):
    text = '# a note\r\n\r\nexport A=1\r\nB = "two words"  # why\r\nC=a$b${A}é\r\nD=\r\n'
    (tmp_path / "x").write_bytes(text.encode(encoding))
    assert read_env_file(str(tmp_path / "x")) == {"A": "1", "B": "two words", "C": "a$b${A}é", "D": ""}
    (tmp_path / "x").write_bytes((text + "\r\nHF_TOKEN: secret").encode(encoding))
    with pytest.raises(StartupError, match=r"^line 8 of \S+ is not NAME=value$"):
        read_env_file(str(tmp_path / "x"))


VERTEX = {"AIP_MODE": "PREDICTION", "AIP_HEALTH_ROUTE": "/h", "AIP_PREDICT_ROUTE": "/p"}


@pytest.mark.parametrize(
    ("env", "port"),
    [
        (VERTEX, 8080),
        ({**VERTEX, "AIP_PORT": "7"}, 7),
        ({**VERTEX, "AIP_PORT": "7", "AIP_HTTP_PORT": "8"}, 8),
        ({"SAGEMAKER_BIND_TO_PORT": "9"}, 9),
        ({"SAGEMAKER_BIND_TO_PORT": "9", "PORT": "10"}, 10),
        ({"BENTOML_CONTAINERIZED": "true", "SAGEMAKER_BASE_DIR": "{folder}"}, 8080),
        ({"BENTOML_CONTAINERIZED": "true", "SAGEMAKER_BASE_DIR": "{folder}/none"}, 3000),
        ({"SAGEMAKER_REGION": "eu-west-1", "SAGEMAKER_BASE_DIR": "{folder}"}, 3000),  # This is a notebook.
    ],
)
def test_the_port_is_the_platforms(read, tmp_path, env, port):
    (tmp_path / "model").mkdir()
    assert read(**{name: value.format(folder=tmp_path) for name, value in env.items()}).listen_port == port


def test_vertex_ai_needs_both_routes(read):
    with pytest.raises(StartupError, match="needs AIP_HEALTH_ROUTE and AIP_PREDICT_ROUTE"):
        read(AIP_MODE="PREDICTION", AIP_HEALTH_ROUTE="/h")


def test_sagemakers_spellings_are_read_and_yield_to_the_usual_ones(read):
    settings = read(HF_API_TOKEN="secret-1", HF_MODEL_REVISION="v1", HF_MODEL_ID="a/b", TIFFIN_MODELS="c/d")
    assert (settings.token, settings.hf_revision, settings.secrets) == ("secret-1", "v1", ["secret-1"])
    assert [each.hf_revision for each in read_catalog(settings).values()] == ["v1", None]
    assert read(HF_MODEL_REVISION="v1", HF_REVISION="v2").hf_revision == "v2"


V1 = {"proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/docker/abc", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "workers", "expected"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 1, [2]),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1, [1]),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "500000 100000"}, 2, [3, 2]),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 3, [1, 1, 1]),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 2, [32, 32]),
        ({"proc/self/cgroup": "0::/pod/us", "sys/fs/cgroup/pod/cpu.max": "400000 100000"}, 1, [4]),
        ({**V1, "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000"}, 1, [2]),
        ({**V1, "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, 1, [64]),
        ({}, 1, [64]),
    ],
)
def test_threads_follow_the_quota_on_a_large_host(monkeypatch, tmp_path, files, workers, expected):
    monkeypatch.setattr(cpus, "_visible_cores", lambda: 64)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert [cpus.compute_threads(Settings(workers=workers), at, tmp_path) for at in range(workers)] == expected


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/system.slice/tiffin.service", "system.slice/memory.max"),
        ("5:memory:/docker/abc\n4:cpu:/x", "memory/memory.limit_in_bytes"),
    ],
)
def test_memory_follows_the_limit_of_any_group_above_us(tmp_path, groups, file):
    for name, text in {"proc/self/cgroup": groups, f"sys/fs/cgroup/{file}": "4096"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.usable_bytes(tmp_path) == 4096


@pytest.mark.parametrize(
    ("device", "cores", "fronts", "batch"),
    [("cpu", 64, 1, 64), ("cuda", 2, 1, 256), ("0", 8, 2, 256), ("cuda:1", 64, 4, 256), ("mps", 16, 1, 64)],
)
def test_front_workers_and_batches_suit_the_device(monkeypatch, tmp_path, device, cores, fronts, batch):
    monkeypatch.setattr(cpus, "_visible_cores", lambda: cores)
    default, chosen = (
        Settings(hf_device=device),
        Settings(hf_device=device, tiffin_front_workers=3, tiffin_max_batch_size=5),
    )
    assert (cpus.front_workers(default, tmp_path), default.max_batch_size()) == (fronts, batch)
    assert (cpus.front_workers(chosen, tmp_path), chosen.max_batch_size()) == (3, 5)


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        ({}, "127.0.0.1"),
        ({"sagemaker_region": "a notebook's"}, "127.0.0.1"),
        ({"bentoml_containerized": "true"}, "0.0.0.0"),
        ({"azureml_model_dir": "/model"}, "0.0.0.0"),
        ({"sagemaker_bind_to_port": 8080}, "0.0.0.0"),
        ({"aip_mode": "PREDICTION", "aip_health_route": "/h", "aip_predict_route": "/p"}, "0.0.0.0"),
    ],
)
def test_only_a_container_or_a_cloud_opens_the_port(variables, host):
    assert Settings(**variables).listen_host == host


@pytest.mark.parametrize(("device", "precision"), [("cuda", "float16"), ("cpu", "auto")])
def test_dtype_sets_the_precision_on_a_gpu(device, precision):
    assert with_dtype(Settings(hf_device=device), "half").tiffin_precision == precision


@pytest.mark.parametrize(
    ("visible", "workers", "expected"),
    [("0-1", 2, ["0", "1"]), ("2-7", 2, ["2-4", "5-7"]), ("0,2,5-7", 2, ["0,2", "5-6"]), ("0", 2, ["", ""])],
)
def test_workers_get_cores_of_their_own(visible, workers, expected):
    settings = Settings(neuron_rt_visible_cores=visible, workers=workers)
    assert [cores.own_cores(settings, worker) for worker in range(workers)] == expected
