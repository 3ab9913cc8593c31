"""Serves text-to-image and image-to-image with diffusers."""

import inspect
import math
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from PIL import Image
from pydantic import BaseModel, Field

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, TooLarge, quoted
from tiffin.media.images import read_image
from tiffin.messages import Request
from tiffin.runner.handler import Handler, Item
from tiffin.runner.plan import slow_costs

from ._generation import Seed
from ._inputs import Given, each_input, require_one_file, string, unlisted
from ._parameters import Parameters
from ._pictures import PICTURE_TYPES, picture

MAX_PIXELS = 2048 * 2048
_MAX_PROMPT_CHARACTERS = 20_000
# In these fields of its output, a pipeline says which images its safety checker has painted black.
_SAFETY_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")

_Pixels = Annotated[int, Field(ge=1, le=8192)]
_PromptText = Annotated[str, Field(max_length=_MAX_PROMPT_CHARACTERS)]
_Scale = Annotated[float, Field(ge=0, le=100)]


class _Size(BaseModel):
    height: _Pixels | None = None
    width: _Pixels | None = None


class SharedOptions(Parameters):
    """The options that go to the pipeline unchanged, and so must be equal within a batch."""

    num_inference_steps: int | None = Field(None, ge=1, le=500)
    guidance_scale: _Scale | None = None
    true_cfg_scale: _Scale | None = None
    image_guidance_scale: _Scale | None = None
    guidance_rescale: float | None = Field(None, ge=0, le=1)
    strength: float | None = Field(None, gt=0, le=1)
    eta: float | None = Field(None, ge=0, le=1)
    clip_skip: int | None = Field(None, ge=0, le=4)
    noise_level: int | None = Field(None, ge=0, le=1000)
    max_sequence_length: int | None = Field(None, ge=1, le=1024)


class DiffusionParameters(SharedOptions):
    prompt: _PromptText | None = None
    negative_prompt: _PromptText | Annotated[list[_PromptText], Field(max_length=100)] | None = None
    height: _Pixels | None = None
    width: _Pixels | None = None
    target_size: _Size = _Size()
    seed: Seed | None = None
    scheduler: str | None = None
    num_images_per_prompt: int = Field(1, ge=1)
    output_type: Literal["pil"] = "pil"
    output_compression: int | None = Field(None, ge=0, le=100)


class _ImageRequest(NamedTuple):
    own: dict[str, Any]  # These may differ within a batch, so the pipeline gets a list of each.
    shared: dict[str, Any]
    scheduler: str | None
    seed: int
    crop: tuple[int, int] | None
    request: Request
    quality: int | None


class Diffusion(Handler[bool]):
    tasks: ClassVar = {"text-to-image": "A lighthouse at dusk", "image-to-image": "@photo.jpg"}
    parameters = DiffusionParameters
    answer_types = PICTURE_TYPES
    slow = True

    @classmethod
    def suits(cls, folder: Path) -> bool:
        return (folder / "model_index.json").is_file()

    def __init__(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.diffusion import load_diffusion

        self._source = source
        self._pipeline = pipeline = load_diffusion(source)
        self._takes = inspect.signature(pipeline.__call__).parameters
        self._own_scheduler = pipeline.scheduler
        self._schedulers = {each.__name__: each for each in getattr(pipeline.scheduler, "compatibles", ())}
        # A transformer reads the latents in patches of two.
        scale = getattr(pipeline, "vae_scale_factor", 8)
        self._multiple = max(8, scale * (2 if getattr(pipeline, "transformer", None) else 1))
        latents = getattr(pipeline, "default_sample_size", None)
        latents = latents or getattr(getattr(getattr(pipeline, "unet", None), "config", None), "sample_size", None)
        self._default_side = latents * scale if isinstance(latents, int) else 1024
        text_config = getattr(getattr(pipeline, "text_encoder", None), "config", None)
        self._text_layers = getattr(text_config, "num_hidden_layers", math.inf)
        self.takes_media = source.task == "image-to-image"
        self.costs = slow_costs(source.device)

    def answers(self, task: str) -> bool:
        return task == self._source.task

    def example_request(self, task: str) -> dict[str, Any]:
        return super().example_request(task) | ({"parameters": {"prompt": "A watercolour"}} if self.takes_media else {})

    def describe(self) -> dict[str, Any]:
        return {"engine": "diffusers", "batch_sharing": "equal"}

    def prepare(self, request: Request) -> tuple[Iterable[Item], bool]:
        given, single = each_input(request, ["image" if self.takes_media else "prompt"], DiffusionParameters)
        require_one_file(request, single)
        # OpenAI's n images arrive as n equal prompts, so each needs its own seed to give a different image.
        return (self._item(each, request, at * request.detailed) for at, each in enumerate(given)), single

    def _item(self, given: Given[DiffusionParameters], request: Request, seed_offset: int) -> Item:
        parameters = given.parameters
        shared, own = self._shared_options(parameters), self._prompts(given)
        width = parameters.width or parameters.target_size.width
        height = parameters.height or parameters.target_size.height
        crop = None
        if self.takes_media:
            image = read_image(given.value, given.where)
            if not width and not height and image.width * image.height > MAX_PIXELS:
                image.thumbnail((2048, 2048))
            size = (width or image.width, height or image.height)
        else:
            size = (width or self._default_side, height or self._default_side)
        if size[0] * size[1] > MAX_PIXELS:
            raise TooLarge(f"an image may have {MAX_PIXELS} pixels, and {size[0]}x{size[1]} has more")

        # The model draws only whole latent cells, so it draws a little more and we crop that off.
        drawn = (size[0] + -size[0] % self._multiple, size[1] + -size[1] % self._multiple)
        if self.takes_media:
            own["image"] = image.resize(drawn, Image.Resampling.LANCZOS)
        if width or height or self.takes_media:
            crop = size
            shared |= {"width": drawn[0], "height": drawn[1]} if "width" in self._takes else {}

        seed = secrets.randbits(63) if parameters.seed is None else (parameters.seed + seed_offset) % 2**64
        data = _ImageRequest(own, shared, parameters.scheduler, seed, crop, request, parameters.output_compression)
        key = (repr(shared), tuple(own), parameters.scheduler, drawn)
        is_cut = any(self._is_cut(text, shared) for text in own.values() if isinstance(text, str))
        return Item(data, max(16, drawn[0] * drawn[1] // 128), key, is_cut)

    def _shared_options(self, parameters: DiffusionParameters) -> dict[str, Any]:
        settings = self._source.settings
        default = {
            "num_inference_steps": settings.default_num_inference_steps,
            "guidance_scale": settings.default_guidance_scale,
        }
        options = parameters.given(*SharedOptions.model_fields)
        if untaken := parameters.given(*options, "negative_prompt").keys() - self._takes.keys():
            raise BadInput(f"this model does not take the parameter {quoted(min(untaken))}")
        if parameters.clip_skip and parameters.clip_skip >= self._text_layers:
            raise BadInput(f"clip_skip must be less than {self._text_layers}, the number of the text encoder's layers")
        if parameters.num_images_per_prompt > 1:
            raise BadInput(
                "an input has one image, so num_images_per_prompt must be 1; list the input several times, "
                "or use n on /v1/images/generations"
            )
        if parameters.scheduler and parameters.scheduler not in self._schedulers:
            raise BadInput(f"bad parameter 'scheduler'; allowed: {', '.join(sorted(self._schedulers))}")
        taken = {name: value for name, value in default.items() if value is not None and name in self._takes}
        options = taken | options
        if "strength" in self._takes:
            steps = options.get("num_inference_steps", self._takes["num_inference_steps"].default)
            strength = options.get("strength", self._takes["strength"].default)
            if steps and steps * strength < 1:
                raise BadInput("strength times num_inference_steps must be at least 1, or no step is left to run")
        return dict(sorted(options.items()))

    def _prompts(self, given: Given[DiffusionParameters]) -> dict[str, Any]:
        prompt = (given.parameters.prompt or "") if self.takes_media else string(given.value, given.where)
        if len(prompt) > _MAX_PROMPT_CHARACTERS:
            raise TooLarge(f"{given.where} has more than {_MAX_PROMPT_CHARACTERS} characters")
        negative = given.parameters.negative_prompt
        if negative is None:
            return {"prompt": prompt}
        return {"prompt": prompt, "negative_prompt": negative if isinstance(negative, str) else ", ".join(negative)}

    def _is_cut(self, prompt: str, options: dict[str, Any]) -> bool:
        parts: list[Any] = [getattr(self._pipeline, name, None) for name in ("tokenizer", "tokenizer_2", "tokenizer_3")]
        default = getattr(self._takes.get("max_sequence_length"), "default", None)
        limit = options.get("max_sequence_length", default) or math.inf
        tokenizers = [each for each in parts if hasattr(each, "encode")]
        cuts = (len(each.encode(prompt)) > min(each.model_max_length, limit) for each in tokenizers)
        return bool(tokenizers) and all(cuts)

    def compute(self, items: Sequence[Item]) -> list[Any]:
        import torch

        batch: list[_ImageRequest] = [item.data for item in items]
        first = batch[0]
        own = {name: [each.own[name] for each in batch] for name in first.own}
        # The generators are on the CPU, so that a seed gives the same image on any device.
        generators = [torch.Generator().manual_seed(each.seed) for each in batch]
        try:
            kind = self._schedulers.get(first.scheduler or "")
            self._pipeline.scheduler = kind.from_config(self._own_scheduler.config) if kind else self._own_scheduler
        except ImportError:
            raise BadInput(f"the scheduler {first.scheduler} needs a package that is not installed") from None
        output = self._pipeline(**own, **first.shared, generator=generators)
        verdicts = [flags for name in _SAFETY_FLAGS if (flags := getattr(output, name, None)) is not None]
        return [
            BadInput("the model's safety checker withheld the image; try another prompt or seed")
            if any(flags[at] for flags in verdicts)
            else picture(self._fitted(image, each), each.request, each.quality)
            for at, (image, each) in enumerate(zip(output.images, batch, strict=True))
        ]

    def _fitted(self, image: Image.Image, data: _ImageRequest) -> Image.Image:
        if data.crop is None:
            return image
        width, height = data.crop
        if "image" in data.own:  # The input was stretched to whole cells, and an upscaler may have enlarged it.
            factor = image.width / data.own["image"].width
            return image.resize((round(width * factor), round(height * factor)), Image.Resampling.LANCZOS)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))

    def finish(self, state: bool, outputs: list[Any]) -> Any:
        return unlisted(outputs, state)
