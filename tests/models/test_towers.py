"""The layers of vision and text towers give their library's answers on both of our engines."""

import copy

import pytest
import torch
import transformers as t

from tests.helpers.families import TOWERS
from tiffin.config.settings import Settings
from tiffin.engines.architectures import vit
from tiffin.engines.architectures.families import families
from tiffin.engines.model import ModelSource
from tiffin.engines.towers import take_over_towers

ENGINES = {"numba": "auto", "triton": "triton"}


def tiny(name, **changes):
    class_name, own = TOWERS[name]
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes |= {"vocab_size": 99, "eos_token_id": 98} if "text" in name else {"image_size": 40, "patch_size": 8}
    torch.manual_seed(0)
    kind = getattr(t, class_name)
    model = kind(kind.config_class(**sizes | own | changes)).eval()
    for parameter in model.parameters():  # Ones and zeros would hide a mistake in reading them.
        parameter.data += (0.2 if parameter.ndim == 1 else 0.1) * torch.randn_like(parameter)
    return model


def taken_over(model, tmp_path, engine="numba"):
    """Returns the result, and an untouched copy of the model."""
    if engine == "triton":
        pytest.importorskip("triton")
    reference, settings = copy.deepcopy(model), Settings(tiffin_engine=ENGINES[engine])
    return take_over_towers(model, ModelSource(tmp_path, "cpu", 2, settings)), reference


def without_its_layers(model):
    """Makes the library's MLPs fail, so that a right answer must have come from our engine."""
    for name, module in model.named_modules():
        if name.endswith(".0.mlp"):
            module.forward = None
    return model


def test_every_family_is_tested():
    assert families("tower").keys() == {tiny(name).config.model_type for name in TOWERS}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", TOWERS)
@torch.no_grad()
def test_towers_alone_and_in_a_batch(tmp_path, name, engine):
    towers, reference = taken_over(model := tiny(name), tmp_path, engine)
    assert towers.engine == engine, towers.reason
    inputs = {"pixel_values": torch.randn(3, 3, 40, 40)}
    if "text" in name:
        inputs = {
            "input_ids": torch.randint(99, (3, 21)),
            "attention_mask": torch.arange(21) < torch.tensor([[21], [4], [17]]),
        }
    together = without_its_layers(model)(**inputs)[0]
    torch.testing.assert_close(together, reference(**inputs)[0], atol=1e-4, rtol=1e-4)
    alone = model(**{key: each[1:2] for key, each in inputs.items()})[0]
    torch.testing.assert_close(alone, together[1:2], atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_padding_inside_an_image_and_the_output_of_each_layer(tmp_path):
    towers, reference = taken_over(model := tiny("smolvlm"), tmp_path)
    pixels, narrow = torch.randn(2, 3, 40, 40), torch.ones(2, 5, 5, dtype=torch.bool)
    narrow[1, :, 3:] = False
    assert towers.engine == "numba"
    for options in ({"patch_attention_mask": narrow}, {"output_hidden_states": True}, {}):
        torch.testing.assert_close(
            dict(model(pixels, **options)), dict(reference(pixels, **options)), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"hidden_act": "mish"}, "activation, mish"), ({"num_attention_heads": 4}, "head size"), ({}, "answers differ")],
)
@torch.no_grad()
def test_a_tower_that_we_cannot_run_is_left_as_it_was(tmp_path, monkeypatch, changes, reason):
    if not changes:
        monkeypatch.setattr(vit, "activation", lambda _: "relu")
    towers, reference = taken_over(model := tiny("vit", **changes), tmp_path)
    assert towers.engine == "torch" and reason in towers.reason
    assert torch.equal(model(pixels := torch.randn(1, 3, 40, 40))[0], reference(pixels)[0])
