"""Embeds images and texts into one space, with the two towers of CLIP or SigLIP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from tiffin.engines.encoder import Encoded, Floats, PaddedEncoder, run_apart
from tiffin.engines.model import Facts, ModelSource
from tiffin.engines.tokenization.layouts import fastest_split, read_layout, require_vocabulary
from tiffin.engines.tokenization.parts import load_part
from tiffin.engines.tokenization.tokens import Text, Tokenizer, TokenOptions
from tiffin.engines.torch.load import require_trusted_modules
from tiffin.engines.torch.network import PaddedNetwork, Tensors
from tiffin.engines.torch.pretrained import load_model, loading
from tiffin.errors import StartupError


class ImageTextModel(NamedTuple):
    model: Any
    tokenizer: Any
    image_processor: Any
    later_modules: Sequence[Any] = ()  # This and the next come from a folder that sentence-transformers saved.
    facts: Facts | None = None


@dataclass
class ImageTextEncoder(PaddedEncoder):
    parts: ImageTextModel

    def encode(self, text: Text, options: TokenOptions) -> Encoded:
        if self.parts.model.config.model_type.startswith("siglip"):
            # SigLIP pools its last position, and was trained with every text padded to its full length.
            options = replace(options, pad_to=self.facts.max_tokens)
        return super().encode(text, options)

    def encode_image(self, image: Any) -> Encoded:
        inputs = dict(self.parts.image_processor(images=image, return_tensors="pt"))
        pixels = inputs["pixel_values"]
        patches = pixels.numel() // (3 * self.parts.model.config.vision_config.patch_size**2)
        return Encoded(inputs, patches, pixels.shape, False)

    def run(self, batch: Sequence[Any]) -> list[Floats]:
        if not isinstance(batch[0], dict):
            return super().run(batch)
        model = self.parts.model
        inputs = {name: torch.cat([each[name] for each in batch]).to(model.device) for name in batch[0]}
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        with torch.inference_mode():
            return list(_vectors(self.parts, model.get_image_features(**inputs)).float().cpu().numpy())


def load_image_text_model(source: ModelSource) -> ImageTextModel:
    if source.static_shape:
        raise StartupError("a model of images and text cannot run on Inferentia; HF_DEVICE=cpu would serve it")
    if not (source.folder / "modules.json").is_file():
        tokenizer, processor = (load_part(source, name) for name in ("tokenizer", "image_processor"))
        return ImageTextModel(load_model(source, ["AutoModel"]), tokenizer, processor)
    require_trusted_modules(source)

    from tiffin.engines.torch.sentence import load_sentence_model, take_settings
    from tiffin.engines.torch.sentence_modules import merge_adapter

    with loading(source):
        first, *later = whole = load_sentence_model(source, "SentenceTransformer")
    if source.base:
        merge_adapter(whole)
    tokenizer, processor = first.processor.tokenizer, first.processor.image_processor
    return ImageTextModel(first.model, tokenizer, processor, later, take_settings(whole, tokenizer.model_max_length))


def image_text_encoder(parts: ImageTextModel, source: ModelSource) -> ImageTextEncoder:
    model, tokenizer = parts.model, parts.tokenizer
    require_vocabulary(tokenizer, source.folder)
    positions = model.config.text_config.max_position_embeddings
    facts = parts.facts or Facts(positions)
    facts = replace(facts, max_tokens=min(facts.max_tokens, positions))
    layout = replace(read_layout(model.text_model, tokenizer, facts.max_tokens), pad_id=tokenizer.pad_token_id or 0)
    network = PaddedNetwork(model, partial(_embed_texts, parts))
    ours = Tokenizer(fastest_split(tokenizer), layout, facts.max_tokens)
    encoder = ImageTextEncoder(facts, "torch", ours, network.run, parts)
    encoder.facts = replace(facts, dimensions=len(run_apart(encoder, ["water"])[0]))
    return encoder


def _embed_texts(parts: ImageTextModel, model: Any, inputs: Tensors) -> torch.Tensor:
    mask = inputs["attention_mask"] if "attention_mask" in parts.tokenizer.model_input_names else None
    return _vectors(parts, model.get_text_features(input_ids=inputs["input_ids"], attention_mask=mask))


def _vectors(parts: ImageTextModel, output: Any) -> torch.Tensor:
    features = {"sentence_embedding": getattr(output, "pooler_output", output)}  # transformers 4 returns the tensor.
    for module in parts.later_modules:
        features = module(features)
    return features["sentence_embedding"]
