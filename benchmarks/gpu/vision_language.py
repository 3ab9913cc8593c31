"""Checks vision-language models: two-way attention inside an image, positions on three axes, and tiles."""

import base64
import io
from typing import Any

import numpy as np
import torch
import transformers as t
from PIL import Image

from benchmarks.gpu.answers import report
from benchmarks.gpu.models import ModelFactory, Shape, word_tokenizer
from benchmarks.in_process import InProcessModel
from tiffin.messages import Request

_SPARE_TOKENS = 16  # These are for the tokens that mark images.
_VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 32, "patch_size": 8}


def check_vision_language(factory: ModelFactory, shape: Shape, settings: dict[str, Any]) -> bool:
    text, folder = factory.config(shape), factory.folder / shape.name
    build = {"Gemma3ForCausalLM": _gemma3, "Qwen3_5ForCausalLM": _qwen3_5}.get(shape.class_name, _smolvlm)
    config, processor = build(text, text["vocab_size"] - _SPARE_TOKENS)
    torch.manual_seed(0)
    with torch.device(factory.device):
        model = t.AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, settings["tiffin_precision"]))
    for name, parameter in model.eval().named_parameters():
        if "mm_input_projection" in name:  # It starts as zeros, which would hide the image.
            parameter.normal_(std=0.1)
    for part in (model, processor):
        part.save_pretrained(folder)
    processor = t.AutoProcessor.from_pretrained(folder)  # The library may pick another class of tokenizer.
    engine, rng = InProcessModel(str(folder), settings), np.random.default_rng(0)
    photos = [Image.fromarray(rng.integers(0, 256, (32, 48, 3), np.uint8)) for _ in range(2 if factory.tiny else 9)]
    parameters = {"max_new_tokens": 1, "details": True, "top_n_tokens": 5}
    answers = engine.answer([Request(_chat(_data_uri(each)), dict(parameters), detailed=True) for each in photos])
    best = [choice.tokens[0].top for (choice,) in answers]

    def logprobs() -> Any:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = (
            processor.apply_chat_template(_chat(each), **options).to(model.device, model.dtype) for each in photos
        )
        rows = (model(**each).logits[0, -1].float().log_softmax(-1) for each in inputs)
        return np.array([own[[token.id for token in top]].tolist() for own, top in zip(rows, best, strict=True)])

    ours, halved = np.array([[token.logprob for token in top] for top in best]), logprobs()
    model.float()
    return report(shape, settings, engine.info, ours, halved, logprobs())


def _chat(image: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "aaab aaac"}]}]


def _data_uri(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _template(place: str) -> str:
    return "{% for part in messages[0].content %}{{ part.text or '" + place + "' }} {% endfor %}"


def _gemma3(text: dict[str, Any], words: int) -> tuple[Any, Any]:
    tokenizer = word_tokenizer(words, False, boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    pictures = t.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    config = t.Gemma3Config(
        text_config=text, vision_config=_VISION, mm_tokens_per_image=16, image_token_index=tokenizer.image_token_id
    )
    return config, t.Gemma3Processor(pictures, tokenizer, chat_template=_template("<boi>"), image_seq_length=16)


def _smolvlm(text: dict[str, Any], words: int) -> tuple[Any, Any]:
    tokenizer = word_tokenizer(words, False, image_token="<image>")
    pictures = t.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = t.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    parts = {"text_config": text | {"model_type": "llama"}, "vision_config": _VISION}
    return t.Idefics3Config(**parts, image_token_id=tokenizer.image_token_id, pad_token_id=0), processor


def _qwen3_5(text: dict[str, Any], words: int) -> tuple[Any, Any]:
    tokenizer = word_tokenizer(words, False, image_token="<|image_pad|>", video_token="<|video_pad|>")
    pictures = t.Qwen2VLImageProcessor(size={"shortest_edge": 256, "longest_edge": 1600}, patch_size=4)
    template = _template("<|image_pad|>")
    processor = t.Qwen3VLProcessor(pictures, tokenizer, t.Qwen3VLVideoProcessor(), chat_template=template)
    pairs = text["head_dim"] // 2
    sections = [pairs // 2, pairs // 4, pairs // 4]
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, "partial_rotary_factor": 1.0}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 96, "num_heads": 1, "patch_size": 4}
    vision |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
    places = {"image_token_id": tokenizer.image_token_id, "video_token_id": tokenizer.video_token_id}
    return t.Qwen3_5Config(text_config=text | {"rope_parameters": rotary}, vision_config=vision, **places), processor
