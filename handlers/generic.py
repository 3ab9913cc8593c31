"""Serves any other task of transformers, and the pipelines that a repository defines in its config.json."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

from pydantic import Field

from tiffin.engines.model import ModelSource, from_pretrained_options, weight_options
from tiffin.errors import BadInput, quoted
from tiffin.hub.files import read_json
from tiffin.media.audio import read_audio, windows
from tiffin.media.images import is_image, read_image
from tiffin.media.results import plain
from tiffin.media.video import read_frames
from tiffin.messages import Blob, Request
from tiffin.runner.handler import Item

from ._generation import GenerateParameters
from ._inputs import unlisted, wrong_shape
from ._intercepted import InterceptedHandler, Notes
from ._parameters import Parameters

# In these tasks, a bare input is a file of this medium and not a text.
_MEDIUM_BY_TASK = {"mask-generation": "image", "keypoint-matching": "image", "video-classification": "video"}
# A pipeline would open a string under one of these keys as a path or a URL, so we decode it first.
_MEDIUM_BY_KEY = {
    **dict.fromkeys(("image", "images", "image_url"), "image"),
    **dict.fromkeys(("audio", "audios", "audio_url"), "audio"),
    **dict.fromkeys(("video", "videos", "video_url"), "video"),
}
_PLACE_KEYS = ("url", "path", "base64")
_IGNORED = ("batch_size", "num_workers", "timeout", "options")
# These parameters load or run code.
_FORBIDDEN = ("chat_template", "custom_generate", "trust_remote_code")
_MAX_AUDIO_SECONDS = 600
_DEFAULT_FRAMES = 16


class _Numbers(Parameters):
    """The numeric parameters of the pipelines for videos, masks and keypoints."""

    top_k: int | None = Field(None, ge=1, strict=True)
    num_frames: int | None = Field(None, ge=1, strict=True)
    frame_sampling_rate: int | None = Field(None, ge=1, strict=True)
    points_per_batch: int | None = Field(None, ge=1, strict=True)
    points_per_crop: int | None = Field(None, ge=1, strict=True)
    crops_n_layers: int | None = Field(None, ge=0, strict=True)
    threshold: float | None = Field(None, strict=True)
    mask_threshold: float | None = Field(None, strict=True)
    pred_iou_thresh: float | None = Field(None, strict=True)
    stability_score_thresh: float | None = Field(None, strict=True)


class AnyPipeline(InterceptedHandler[bool]):
    takes_media = True

    def load(self, source: ModelSource) -> None:
        import transformers

        from tiffin.engines.pipelines.batching import Batching
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.torch.pretrained import load_pipeline, loading

        own = read_json(source.weights / "config.json", {}).get("custom_pipelines", {}).get(source.task)
        self._is_own = bool(own)
        if own:
            options = from_pretrained_options(source)
            placement = {} if source.settings.hf_device_map else {"device": source.device}
            with loading(source):
                self._pipeline = transformers.pipeline(
                    source.task,
                    str(source.folder),
                    trust_remote_code=options["trust_remote_code"],
                    **weight_options(source, None),
                    **placement,
                )
        else:
            self._pipeline = load_pipeline(source, source.task)
        model, tokenizer = self._pipeline.model, self._pipeline.tokenizer
        self._generates = bool(
            not own and tokenizer and model.can_generate() and self._pipeline._pipeline_calls_generate
        )
        self.batching = GenerationBatching(model, tokenizer) if self._generates else Batching(model)
        self._medium = own.get("type", "") if own else _MEDIUM_BY_TASK.get(source.task, "")
        self._own_names = {
            name
            for method in (self._pipeline._sanitize_parameters, self._pipeline.__call__)
            for name in inspect.signature(method).parameters
        } - {*GenerateParameters.model_fields, *GenerateParameters.groups}

    def example(self, task: str) -> Any:
        files = {"image": "@photo.jpg", "video": "@clip.mp4", "audio": "@sound.wav"}
        return files.get(self._medium, "Once upon a time")

    def answers(self, task: str) -> bool:
        return task == self.source.task

    def prepare(self, request: Request) -> tuple[Iterable[Item], bool]:
        inputs = request.inputs
        single = not isinstance(inputs, list) or self._is_one_input(inputs)
        given = {
            name: value for name, value in request.parameters.items() if name not in _IGNORED and value is not None
        }
        return (self.start(partial(self._answer, each, given)) for each in ([inputs] if single else inputs)), single

    def _is_one_input(self, inputs: list[Any]) -> bool:
        """Returns whether the list is a single input: a conversation, or two images to match."""
        first = inputs[0] if inputs else []
        pair = self.source.task == "keypoint-matching" and not isinstance(first, list)
        return pair or (isinstance(first, dict) and "role" in first)

    def _answer(self, value: Any, given: dict[str, Any], notes: Notes) -> Any:
        if not self._is_own and self._medium and not _holds_files(value):
            raise wrong_shape("inputs", value, "a file, or an object that holds one")
        options = self._decoded({**given, **value} if isinstance(value, dict) else given, None, "the request")
        positional = [] if isinstance(value, dict) else [self._decoded(value, self._medium, "inputs")]
        if self._generates:
            if _characters([positional, options]) > (limit := 16 * (self.batching.positions or 1 << 16)):
                raise BadInput(f"the prompt has more than {limit} characters, which is past the model's context")
            rest = GenerateParameters.parse({k: v for k, v in options.items() if k not in self._own_names})
            notes.seed = rest.seed
            generate = {k: v for k, v in rest.generate_options(self._pipeline.model).items() if v is not None}
            options = {name: each for name, each in options.items() if name in self._own_names}
            options |= {"generate_kwargs": generate}
        elif not self._is_own:
            self._require_known(positional, options)
        return plain(self._pipeline(*positional, **options))

    def _require_known(self, positional: list[Any], options: dict[str, Any]) -> None:
        """Raises BadInput for bad parameters. The library checks names and choices in one method, but never numbers."""
        try:
            bound = inspect.signature(self._pipeline.__call__).bind(*positional, **options)
            self._pipeline._sanitize_parameters(**bound.arguments.get("kwargs", {}))
        except (TypeError, ValueError) as error:
            raise BadInput(f"bad parameters for {self.source.task}: {str(error)[:300]}") from None
        _Numbers.parse({name: each for name, each in options.items() if name in _Numbers.model_fields})
        frames = getattr(self._pipeline.model.config, "num_frames", None)
        if frames and options.get("num_frames", frames) != frames:
            raise BadInput(f"num_frames must be {frames}, which this model was trained on")

    def _decoded(self, value: Any, medium: str | None, where: str) -> Any:
        if isinstance(value, list):
            return [self._decoded(each, medium, where) for each in value]
        if isinstance(value, dict):
            if forbidden := value.keys() & set(_FORBIDDEN):
                raise BadInput(f"{quoted(min(forbidden))} cannot be set by a request")
            placed = _MEDIUM_BY_KEY.get(str(value.get("type")), medium or "image")
            kinds = {key: placed if key in _PLACE_KEYS else _MEDIUM_BY_KEY.get(key) for key in value}
            kinds |= {key: self._medium for key in ("inputs", "input") if key in value}
            return {key: self._decoded(each, kinds[key], f"{where}.{key[:40]}") for key, each in value.items()}
        if isinstance(value, Blob) and medium not in ("image", "audio", "video"):
            medium = "image" if is_image(value.data) else "audio"
        if not isinstance(value, str | Blob):
            return value
        if medium == "image":
            return read_image(value, where)
        if medium == "audio":
            rate = getattr(self._pipeline.feature_extractor, "sampling_rate", 16000)
            first = next(windows(read_audio(value, where, rate), _MAX_AUDIO_SECONDS * rate, right=1))
            if first.right:
                raise BadInput(f"{where} is longer than {_MAX_AUDIO_SECONDS} s, the limit for this task")
            return first.samples
        if medium == "video":
            return read_frames(value, where, getattr(self._pipeline.model.config, "num_frames", _DEFAULT_FRAMES))
        return value

    def finish(self, state: bool, outputs: list[Any]) -> Any:
        return unlisted(outputs, state)


def _holds_files(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_files, value.values()))
    if isinstance(value, list):
        return bool(value) and all(map(_holds_files, value))
    return isinstance(value, str | Blob)


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
