"""Each worker gets a device."""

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
