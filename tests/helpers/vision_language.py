"""These build tiny vision-language models, each with its own family's processor."""

import copy

import torch
import transformers as t

from tests.helpers.families import EXPERTS, GEMMA_3, HYBRID, HYBRID_EXPERTS
from tests.helpers.language import add_noise, byte_tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.3}
VISION = {**SIZES, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
TEXT = {**SIZES, "hidden_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TEXT |= {"max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SQUARE = {"height": 32, "width": 32}


def _template(place):
    return (
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
        f"{{{{ '{place}' if p.type == 'image' else p.text }}}}"
        "{% endfor %} {% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )


def _tokenizer(*unnamed, **named):
    """Returns a tokenizer with these special tokens, and the options of a text model for it."""
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.add_tokens([*unnamed, *named.values()], special_tokens=True)
    core, ends = tokenizer.backend_tokenizer, {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    tokenizer = t.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|endoftext|>", **ends, extra_special_tokens=named
    )
    return tokenizer, {**TEXT, "vocab_size": len(tokenizer)}


def _idefics3(config_class):
    rows = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer, text = _tokenizer("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *rows)
    pictures = t.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = t.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    place = tokenizer.convert_tokens_to_ids("<image>")
    text |= {"model_type": "llama"}
    return config_class(vision_config=VISION, text_config=text, image_token_id=place, pad_token_id=0), processor


def _gemma3():
    tokenizer, text = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    pictures = t.Gemma3ImageProcessor(size={"height": 40, "width": 40})
    processor = t.Gemma3Processor(pictures, tokenizer, chat_template=_template("<boi>"), image_seq_length=25)
    config = t.Gemma3Config(
        text_config={**text, **GEMMA_3},
        vision_config={**VISION, "image_size": 40},
        mm_tokens_per_image=25,  # An image is longer than the window.
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def _llava(config_class, processor_class, pictures_class, **grids):
    tokenizer, text = _tokenizer(image_token="<image>")
    pictures = pictures_class(size={"shortest_edge": 32}, crop_size=SQUARE, **grids)
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "patch_size": 8}
    parts = {"vision_config": t.CLIPVisionConfig(**VISION), "text_config": t.Qwen2Config(**text)}
    config = config_class(**parts, image_token_index=tokenizer.image_token_id, **grids)
    return config, processor_class(pictures, tokenizer, chat_template=_template("<image>"), **options)


def _qwen(config_class, text_changes, **vision_changes):
    tokenizer, text = _tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    pictures = t.Qwen2VLImageProcessor(size={"shortest_edge": 256, "longest_edge": 1600}, patch_size=4)
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = t.Qwen3VLProcessor(pictures, tokenizer, t.Qwen3VLVideoProcessor(), chat_template=template)
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 40, "num_position_embeddings": 16, "initializer_range": 0.3, **vision_changes}
    places = {"image_token_id": processor.image_token_id, "video_token_id": processor.video_token_id}
    text |= {"rope_parameters": rotary, **text_changes}
    return config_class(text_config=text, vision_config=vision, **places), processor


DEEPSTACK = {"deepstack_visual_indexes": [0]}
QWEN_2 = {"hidden_size": 64}
# Each family has its builder, and the path that it takes.
VISION_LANGUAGE = {
    "idefics3": (lambda: _idefics3(t.Idefics3Config), "native"),
    "smolvlm": (lambda: _idefics3(t.SmolVLMConfig), "native"),
    "gemma3": (_gemma3, "native"),
    "llava": (lambda: _llava(t.LlavaConfig, t.LlavaProcessor, t.CLIPImageProcessor), "native"),
    "llava_next": (
        lambda: _llava(
            t.LlavaNextConfig,
            t.LlavaNextProcessor,
            t.LlavaNextImageProcessor,
            image_grid_pinpoints=[[32, 64], [64, 32]],
        ),
        "native",
    ),
    "vipllava": (
        lambda: _llava(
            lambda **given: t.VipLlavaConfig(**given, vision_feature_layers=[-2]),
            t.LlavaProcessor,
            t.CLIPImageProcessor,
        ),
        "general",
    ),
    "qwen2_vl": (lambda: _qwen(t.Qwen2VLConfig, QWEN_2, embed_dim=32, hidden_size=64), "paged"),
    "qwen2_5_vl": (lambda: _qwen(t.Qwen2_5_VLConfig, QWEN_2, out_hidden_size=64, window_size=16), "paged"),
    "qwen3_vl": (lambda: _qwen(t.Qwen3VLConfig, {}, **DEEPSTACK), "paged"),
    "qwen3_vl_moe": (lambda: _qwen(t.Qwen3VLMoeConfig, EXPERTS, **DEEPSTACK), "paged"),
    "qwen3_5": (lambda: _qwen(t.Qwen3_5Config, HYBRID), "paged"),
    "qwen3_5_moe": (lambda: _qwen(t.Qwen3_5MoeConfig, HYBRID_EXPERTS), "paged"),
}


def tiny_vision_language_model(folder, name, dtype=torch.float32):
    config, processor = VISION_LANGUAGE[name][0]()
    torch.manual_seed(0)
    model = add_noise(t.AutoModelForImageTextToText.from_config(config))
    for parameter in model.parameters():  # Some heads and projectors start small or as zeros, which hides the image.
        if parameter.ndim == 2 and parameter.std() < 0.1:
            torch.nn.init.normal_(parameter, std=0.3)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
