"""Each worker gets a device."""

from types import SimpleNamespace

import pytest

from tiffin.config.settings import Settings
from tiffin.engines import devices
from tiffin.errors import StartupError


def test_workers_take_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(devices, "_may_have_gpu", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert [devices.pick_device(Settings(hf_device="auto"), at) for at in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert devices.pick_device(Settings(hf_device="1"), 0) == "cuda:1"
    with pytest.raises(StartupError, match="HF_DEVICE=cuda:2 is not available"):
        devices.pick_device(Settings(hf_device="cuda:2"), 0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Returns a function that sets torch's CUDA and the driver's, on a machine with one NVIDIA GPU."""
    monkeypatch.setattr(devices, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "NVIDIA_DEVICE_FILE", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)

    def set_up(built_for, driver, gpus=1):
        def report(pointer):
            pointer._obj.value = driver

        monkeypatch.setattr("torch.version.cuda", built_for)
        monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
        monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=report))

    return set_up


@pytest.mark.parametrize("device", ["auto", "cuda:0"])
@pytest.mark.parametrize(
    ("built_for", "driver", "words"),
    [("13.0", 12020, r"driver 580 or later.* CUDA 12\.2;"), ("12.8", 11040, r"driver 525 or later.* CUDA 11\.4;")],
)
def test_an_old_driver_stops_the_start(machine, monkeypatch, device, built_for, driver, words):
    machine(built_for, driver)
    with pytest.raises(StartupError, match=words):
        devices.pick_device(Settings(hf_device=device), 0)
    assert devices.pick_device(Settings(hf_device="cpu"), 0) == "cpu"
    machine(built_for, driver, gpus=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.pick_device(Settings(hf_device="auto"), 0) == "cpu"


@pytest.mark.parametrize(("built_for", "driver"), [("12.8", 12020), ("12.8", 13000), ("13.0", 13000)])
def test_a_driver_of_the_same_major_version_or_a_later_one_serves(machine, built_for, driver):
    machine(built_for, driver)
    assert devices.pick_device(Settings(hf_device="auto"), 0) == "cuda:0"


def test_a_gpu_that_goes_unused_is_logged(machine, caplog):
    machine(None, 13000, gpus=0)
    assert devices.pick_device(Settings(hf_device="auto"), 0) == "cpu"
    assert "sees no GPU" in caplog.text
