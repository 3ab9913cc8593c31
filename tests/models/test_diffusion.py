"""text-to-image and image-to-image give the images of diffusers with the toolkit's scheduler."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch

from tests.helpers.files import drawing, encoded, opened
from tests.support import Loaded, as_json, assert_answers, refusal
from tiffin.errors import BadInput, StartupError
from tiffin.messages import Request


def levels(reply):
    return np.asarray(opened(as_json(reply))).tolist()


def drawn(kind, folder, cases):
    draw = kind.from_pretrained(folder)
    if kind is diffusers.AutoPipelineForText2Image:
        draw.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(draw.scheduler.config)
    for case in cases:
        generator = torch.Generator().manual_seed(case.pop("seed"))
        yield np.asarray(draw(**{"num_inference_steps": 3, **case}, generator=generator).images[0], float)


@pytest.fixture
def model(loaded, tiny):
    return loaded(tiny("stable_diffusion"), default_num_inference_steps=3, default_guidance_scale=2)


def test_requests_of_equal_size_and_steps_share_a_batch(model, tiny):
    cases = [
        ("a cat", {"seed": 1}),
        ("a very tall lighthouse", {"seed": 2}),
        ("a cat", {"seed": 1, "width": 48, "height": 24, "negative_prompt": "dog"}),
        ("a fox", {"seed": 3, "width": 48, "height": 24, "negative_prompt": "hen"}),
        ("a cat", {"seed": 1, "num_inference_steps": 2, "guidance_scale": 9}),
    ]
    asked = [{"prompt": prompt, "guidance_scale": 2, **own} for prompt, own in cases]
    wanted = list(drawn(diffusers.AutoPipelineForText2Image, tiny("stable_diffusion"), asked))
    assert_answers(model, cases, wanted, 1, "equal", levels)
    assert sorted(each.requests for each in model.passes) == [1, 2, 2]


def test_image_to_image(tiny):
    cases = [
        (drawing(48, 32, seed), {"prompt": text, "seed": seed}) for seed, text in enumerate(["a cat", "a big dog"])
    ]
    asked = [{"image": image, **own} for image, own in cases]
    wanted = list(drawn(diffusers.AutoPipelineForImage2Image, tiny("stable_diffusion"), asked))
    model = Loaded(tiny("stable_diffusion"), "image-to-image", default_num_inference_steps=3)
    assert_answers(model, [(encoded(image), own) for image, own in cases], wanted, 1, "equal", levels)
    assert opened(model.ask(encoded(drawing(45, 27)))).size == (45, 27)
    assert "no step is left" in refusal(model, encoded(drawing(32, 32)), strength=0.1)


def test_any_size(model):
    assert opened(model.ask({"prompt": "a cat"}, target_size={"width": 45, "height": 19})).size == (45, 19)
    assert "4194304 pixels" in refusal(model, "a cat", width=4096, height=4096)


def test_images_differ_without_a_seed_and_a_scheduler_stays_with_its_request(model):
    assert model.ask("a cat") != model.ask("a cat")
    before = model.ask("a cat", seed=1)
    assert model.ask("a cat", seed=1, scheduler="EulerDiscreteScheduler") != before == model.ask("a cat", seed=1)


def test_a_prompt_that_the_model_cuts_is_flagged(model):
    requests = [Request("a cat"), Request("a cat " * 40), Request("a cat", {"negative_prompt": "a dog " * 40})]
    assert [each.truncated for each in model.replies(requests)] == [0, 1, 1]


def test_an_image_that_the_safety_checker_blacks_out_is_its_callers_error(model, monkeypatch):
    def checker(images, *_):
        images[0] = 0
        return images, [at == 0 for at in range(len(images))]

    monkeypatch.setattr(model.handler._pipeline, "run_safety_checker", checker)
    blocked, passed = model.replies([Request("a cat"), Request("a dog")])
    assert isinstance(blocked.error, BadInput) and "safety checker" in str(blocked.error)
    assert np.any(levels(passed)) and [each.requests for each in model.passes] == [2]


def test_more_images_or_another_form_of_them_are_refused(model):
    assert "must be 1" in refusal(model, "a cat", num_images_per_prompt=2)
    assert "output_type" in refusal(model, "a cat", output_type="latent")
    assert model.ask("a cat", seed=1, num_images_per_prompt=1, output_type="pil") == model.ask("a cat", seed=1)


def test_clip_skip_takes_the_prompt_from_an_earlier_layer(model, tiny):
    draw = diffusers.AutoPipelineForText2Image.from_pretrained(tiny("stable_diffusion"))
    ids = draw.tokenizer("a cat", padding="max_length", return_tensors="pt").input_ids
    earlier = draw.text_encoder.final_layer_norm(draw.text_encoder(ids, output_hidden_states=True).hidden_states[-2])
    case = {"prompt_embeds": earlier.detach(), "guidance_scale": 2, "seed": 1}
    wanted = list(drawn(diffusers.AutoPipelineForText2Image, tiny("stable_diffusion"), [case]))
    assert_answers(model, [("a cat", {"seed": 1, "clip_skip": 1})] * 2, wanted * 2, 1, "equal", levels)
    assert model.ask("a cat", seed=1, clip_skip=1) != model.ask("a cat", seed=1)
    assert "less than 2" in refusal(model, "a cat", clip_skip=2)


def test_a_part_with_code_of_its_own_runs_only_with_trust(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(tiny("stable_diffusion"), tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps({**index, "scheduler": ["own", "PNDMScheduler"]}))
    (folder / "scheduler/own.py").write_text("raise RuntimeError('it ran')")
    with pytest.raises(StartupError, match="HF_TRUST_REMOTE_CODE=1"):
        Loaded(folder)
    with pytest.raises(RuntimeError, match="it ran"):
        Loaded(folder, hf_trust_remote_code=True)
