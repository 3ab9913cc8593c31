"""Converts vLLM's prompts and sampling parameters to ours, and our choices to its outputs."""

import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from tiffin.errors import quoted
from tiffin.hub.files import read_json
from tiffin.llm_types import CompletionOutput, Logprob, RequestOutput, SamplingParams
from tiffin.messages import Blob, Choice, Token, TokenIds

ImageInput = Image.Image | Path | bytes

# vLLM reads only these from a generation config, and so samples even if `do_sample` is false.
_MODEL_DEFAULTS = ("repetition_penalty", "temperature", "top_k", "top_p", "min_p", "max_new_tokens")


def inputs_of(prompts: Any, takes_images: bool = False) -> list[Any]:
    given = [prompts] if isinstance(prompts, str | dict | ImageInput) else list(prompts)
    listed = [given] if given and isinstance(given[0], int) else given
    return [image if takes_images and (image := _image(each)) is not None else _input(each) for each in listed]


def _image(prompt: Any) -> ImageInput | None:
    if isinstance(prompt, dict) and isinstance(media := prompt.get("multi_modal_data"), dict):
        if prompt.get("prompt") or media.keys() != {"image"}:
            raise ValueError("a prompt to embed is one image or one text, not both")
        prompt = media["image"]
    return prompt if isinstance(prompt, ImageInput) else None


def image_file(image: ImageInput) -> Blob:
    if not isinstance(image, Image.Image):
        return Blob(image if isinstance(image, bytes) else image.read_bytes())
    # Neither format loses anything, and only PNG keeps every kind of transparency.
    file, kind = io.BytesIO(), "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
    upright = ImageOps.exif_transpose(image)
    upright.save(file, kind, compress_level=1)
    return Blob(file.getvalue())


def _input(prompt: Any) -> str | TokenIds:
    if isinstance(prompt, dict) and prompt and prompt.keys() <= {"prompt", "prompt_token_ids"}:
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if isinstance(prompt, str):
        return str(prompt)
    if isinstance(prompt, list) and all(type(each) is int for each in prompt):
        return TokenIds(prompt)
    raise ValueError(f"a prompt must be a text or a list of token ids, not {quoted(prompt)}")


def model_sampling(folders: list[Path]) -> SamplingParams:
    """Returns the defaults of the first folder that has a generation config. An older model has them in its config."""
    files = (folder / name for name in ("generation_config.json", "config.json") for folder in folders)
    config: dict[str, Any] = next((read_json(file, {}) for file in files if file.is_file()), {})
    stated = {name: config[name] for name in _MODEL_DEFAULTS if config.get(name) is not None}
    if "max_new_tokens" in stated:
        stated["max_tokens"] = stated.pop("max_new_tokens")
    return SamplingParams(**stated)


def parameters_of(sampling: SamplingParams, inputs: Any) -> dict[str, Any]:
    parameters = asdict(sampling)
    if sampling.max_tokens is not None and sampling.max_tokens < 1:
        raise ValueError("max_tokens must be at least 1")
    logprobs, prompt_logprobs = parameters.pop("logprobs"), parameters.pop("prompt_logprobs")
    truncate = parameters.pop("truncate_prompt_tokens")
    return parameters | {
        "top_k": max(sampling.top_k, 0),
        "truncate": truncate,
        "details": logprobs is not None,
        "decoder_input_details": prompt_logprobs is not None,
        "top_n_tokens": max(logprobs or 0, prompt_logprobs or 0),
        "return_full_text": isinstance(inputs, list),  # This returns the prompt that a conversation becomes.
    }


def output_of(request_id: str, prompt: Any, sampling: SamplingParams, choices: list[Choice]) -> RequestOutput:
    def completion(choice: Choice) -> CompletionOutput:
        count, stop = sampling.logprobs, choice.stopped_by
        return CompletionOutput(
            choice.index,
            choice.text,
            choice.ids,
            None if count is None else sum(token.logprob or 0 for token in choice.tokens),
            None if count is None else [_logprobs(token, count) for token in choice.tokens],
            choice.finish,
            stop if isinstance(stop, str) or stop in (sampling.stop_token_ids or ()) else None,
        )

    first, count = choices[0], sampling.prompt_logprobs
    scored = None if count is None else [None, *(_logprobs(token, count) for token in first.prompt[1:])]
    text = prompt if isinstance(prompt, str) else first.echo or None
    completions = list(map(completion, choices))
    return RequestOutput(request_id, text, first.prompt_ids, scored, completions, first.cached_tokens)


def _logprobs(token: Token, count: int) -> dict[int, Logprob]:
    return {
        each.id: Logprob(each.logprob or 0, each.rank, each.raw.decode(errors="replace"))
        for each in (token, *token.top[:count])
    }
