"""The bodies that the clients send for each task. No server sees a body twice, so a cache would not help it."""

import base64
import io
import random
import wave
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from PIL import Image, ImageFilter

from tiffin.jobs.calls import RouteCall
from tiffin.media.audio import read_audio
from tiffin.samples.texts import distinct_texts

SPEECH = Path(__file__).parent.parent / "tests" / "recorded" / "media" / "long.mp3"
RATE = 16000

_CLIP_SECONDS = 10
_CONTEXT_WORDS = 110  # This makes about 150 tokens.
_LONG_WORDS = (200, 350)  # These mostly make 300 to 540 tokens.
_NEW_TOKENS = 64
_PHOTO_SIZE = (640, 480)


def bodies(task: str, seed: int, parameters: dict[str, Any], shape: str = "sentence") -> Iterator[bytes]:
    if task == "automatic-speech-recognition":
        return _clips(seed)
    if task == "image-classification":
        return _photos(seed)
    if task == "image-text-to-text":
        return _questions_about_photos(seed, parameters)
    return (orjson.dumps({"inputs": inputs, "parameters": parameters}) for inputs in _text_inputs(task, seed, shape))


def _text_inputs(task: str, seed: int, shape: str) -> Iterator[Any]:
    texts, rng = distinct_texts(seed), random.Random(seed)
    words = (word for text in texts for word in text.split())
    if task == "question-answering":
        while True:
            yield {"question": "How are names bound?", "context": " ".join(islice(words, _CONTEXT_WORDS))}

    def one() -> Any:
        text = " ".join(islice(words, rng.randint(*_LONG_WORDS))) if shape == "long" else next(texts)
        return ["how are names bound?", text] if task == "sentence-ranking" else text

    while True:
        yield [one() for _ in range(32)] if shape == "list" else one()


def call_of(body: bytes) -> RouteCall:
    return RouteCall("", body, {b"RI": "audio/wav", b"\xff\xd8": "image/jpeg"}.get(body[:2], "application/json"))


def translated(body: bytes, url: str, model: str) -> bytes:
    """Rewrites a body for a peer whose route is OpenAI's or Infinity's."""
    route = url.rpartition("/")[2]
    if route not in ("embeddings", "classify", "rerank"):
        return body
    inputs = orjson.loads(body)["inputs"]
    if route == "rerank":
        pairs = inputs if isinstance(inputs[0], list) else [inputs]
        return orjson.dumps({"model": model, "query": pairs[0][0], "documents": [text for _, text in pairs]})
    return orjson.dumps({"model": model, "input": inputs if isinstance(inputs, list) else [inputs]})


def save_idle_model(folder: str) -> str:
    """Saves a classifier so small that only the serving takes time, and returns its folder."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    for part in (tokenizer, transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))):
        part.save_pretrained(folder)
    return folder


def save_qwen3_embedding_shape(folder: str) -> str:
    """Saves a model with the shape and the stored precision of Qwen3-Embedding-0.6B, and random weights."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    from benchmarks.gpu.models import QWEN

    model = transformers.Qwen3ForCausalLM._from_config(transformers.Qwen3Config(**QWEN.config), dtype=torch.bfloat16)
    for part in (transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), model):
        part.save_pretrained(folder)
    Path(folder, "chat_template.jinja").unlink()
    SentenceTransformer(folder, device="cpu").save(folder, create_model_card=False)  # This adds last-token pooling.
    return folder


MADE_MODELS = {"nothing": save_idle_model, "qwen3-embedding-shape": save_qwen3_embedding_shape}


def wav(samples: Any) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def speech() -> Any:
    return np.concatenate(list(read_audio(SPEECH.read_bytes(), "the sample", RATE)))


def _clips(seed: int) -> Iterator[bytes]:
    rng, sound = random.Random(seed), speech()
    while True:
        start = rng.randrange(len(sound) - _CLIP_SECONDS * RATE)
        yield wav(sound[start : start + _CLIP_SECONDS * RATE])


def _photo(rng: np.random.Generator) -> bytes:
    """Returns blurred noise, which compresses about as a photo does."""
    noise = Image.fromarray(rng.integers(0, 256, (*_PHOTO_SIZE[::-1], 3), np.uint8))
    noise.filter(ImageFilter.GaussianBlur(1)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _photos(seed: int) -> Iterator[bytes]:
    """Repeats a few photos, because encoding each anew would take the servers' CPU."""
    rng = np.random.default_rng(seed)
    files = [_photo(rng) for _ in range(16)]
    while True:
        yield from (file + rng.bytes(8) for file in files)  # A decoder ignores what follows the image.


def _questions_about_photos(seed: int, parameters: dict[str, Any]) -> Iterator[bytes]:
    """Makes a new photo for each question, because a prefix cache would know the same pixels again."""
    rng, length = np.random.default_rng(seed), {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    while True:
        image = {"type": "image", "image": base64.b64encode(_photo(rng)).decode()}
        chat = [{"role": "user", "content": [image, {"type": "text", "text": "Describe this picture."}]}]
        yield orjson.dumps({"inputs": {"text": chat}, "parameters": {"generate_kwargs": length, **parameters}})
