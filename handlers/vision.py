"""Serves the tasks that read one image, through transformers' own pipelines."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import Field

from tiffin.engines.choice import open_onnx
from tiffin.engines.model import IMAGE_CLASSIFIER, ModelSource, Recipe
from tiffin.errors import BadInput
from tiffin.media.images import image_base64, read_detailed_image, read_image

from ._inputs import Given
from ._intercepted import EachInput, EachInputState, Notes, run_steps
from ._parameters import HypothesisParameters, LabelParameters, Parameters, RankedParameters
from ._text import class_scores

# This bounds memory, because the library scales the scores of every class or query up to the image's size.
_MAX_MASK_SCORES = 1 << 27
# This is four images of the usual size. They keep a CPU busy, and more would not fit in its cache.
_CPU_BUDGET = 784


class ImageFeatureParameters(Parameters):
    pool: bool = False


class DetectionParameters(Parameters):
    threshold: float | None = Field(None, ge=0, le=1)


class ZeroShotDetectionParameters(LabelParameters, DetectionParameters):
    top_k: int | None = Field(None, ge=1)


class SegmentationParameters(DetectionParameters):
    subtask: Literal["semantic", "instance", "panoptic"] | None = None
    mask_threshold: float | None = Field(None, ge=0, le=1)
    overlap_mask_area_threshold: float | None = Field(None, ge=0, le=1)


class ImagePipeline(EachInput):
    """The base of image tasks. Only equal shapes are batched, since padding changes what models like DETR see."""

    keys = ("image", "images")
    takes_media = True

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.torch.pretrained import load_pipeline
        from tiffin.engines.towers import take_over_towers

        self.pipeline = load_pipeline(source, source.task)
        self.towers = take_over_towers(self.pipeline.model, source)
        self.batching = self.open_batching()

    def describe(self) -> dict[str, Any]:
        return super().describe() | self.towers.describe()

    def open_batching(self) -> Any:
        from tiffin.engines.pipelines.batching import Batching

        return Batching(self.pipeline.model)

    def answer(self, given: Given[Any], notes: Notes) -> Any:
        return run_steps(self.pipeline, partial(read_image, given.value, given.where), **given.parameters.given())


class ImageClassification(ImagePipeline):
    tasks: ClassVar = {"image-classification": "@photo.jpg"}
    parameters = RankedParameters

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.onnx.session import open_graph

        super().load(source)
        if self.towers.engine == "torch" and (source.device == "cpu" or source.settings.tiffin_engine == "onnx"):
            recipe = Recipe("transformers", IMAGE_CLASSIFIER)
            self._export, reason = open_onnx(source, recipe, open_graph, self.towers.reason)
            if not self._export:
                self.towers = self.towers._replace(reason=reason)
                return
            self.towers = self.towers._replace(engine="onnx")
            self.batching.methods["forward"] = partial(self._forward, self.batching.methods["forward"])
        if self.towers.engine in ("numba", "onnx"):
            import torch

            torch.set_num_threads(1)  # Torch's idle threads would spin and compete with the engine's.
            self.costs = replace(self.costs, token_budget=_CPU_BUDGET)

    def answer(self, given: Given[RankedParameters], notes: Notes) -> Any:
        """Ranks the labels itself, because the pipeline takes a tenth of a pass's time to look up a thousand names."""
        pipeline, config, parameters = self.pipeline, self.pipeline.model.config, given.parameters
        logits = pipeline.forward(pipeline.preprocess(read_image(given.value, given.where)))["logits"][0]
        scores = class_scores(logits.float().numpy(), parameters.function_to_apply or "default", config.problem_type)
        best_first = np.argsort(-scores, kind="stable")[: parameters.top_k].tolist()
        return [{"label": config.id2label[at], "score": float(scores[at])} for at in best_first]

    def _forward(self, own: Callable[..., Any], pixel_values: Any) -> Any:
        import torch
        from transformers.modeling_outputs import ImageClassifierOutput

        assert self._export
        if list(pixel_values.shape[1:]) != self._export.get_inputs()[0].shape[1:]:
            return own(pixel_values=pixel_values)
        logits = self._export.run(None, {"pixel_values": pixel_values.contiguous().numpy()})[0]
        return ImageClassifierOutput(logits=torch.from_numpy(logits))


class ImageFeatures(ImagePipeline):
    tasks: ClassVar = {"image-feature-extraction": "@photo.jpg"}
    parameters = ImageFeatureParameters

    def answer(self, given: Given[ImageFeatureParameters], notes: Notes) -> Any:
        if given.parameters.pool and any("pooler." in name for name in self.pipeline.model.unloaded):
            raise BadInput("this model was saved without its pooling layer, so pool would give random numbers")
        output = self.pipeline.forward(self.pipeline.preprocess(read_image(given.value, given.where)))
        if given.parameters.pool and "pooler_output" not in output:
            raise BadInput("this model has no pooling layer; leave out pool")
        return self.pipeline.postprocess(output, pool=given.parameters.pool, return_tensors=True).clone()


class DepthEstimation(ImagePipeline):
    tasks: ClassVar = {"depth-estimation": "@photo.jpg"}

    def answer(self, given: Given[Any], notes: Notes) -> Any:
        return run_steps(self.pipeline, partial(read_detailed_image, given.value, given.where))


class ObjectDetection(ImagePipeline):
    tasks: ClassVar = {"object-detection": "@photo.jpg"}
    parameters = DetectionParameters


class ZeroShotImageClassification(ImagePipeline):
    tasks: ClassVar = {"zero-shot-image-classification": "@photo.jpg"}
    example_parameters: ClassVar = {"candidate_labels": "cat,dog"}
    parameters = HypothesisParameters

    def open_batching(self) -> Any:
        from tiffin.engines.pipelines.batching import DualBatching, text_padding

        return DualBatching(self.pipeline.model, text_padding(self.pipeline.tokenizer))


class ZeroShotObjectDetection(ImagePipeline):
    tasks: ClassVar = {"zero-shot-object-detection": "@photo.jpg"}
    example_parameters: ClassVar = {"candidate_labels": "cat,dog"}
    parameters = ZeroShotDetectionParameters

    def open_batching(self) -> Any:
        from tiffin.engines.pipelines.batching import Batching, text_padding

        # Grounding DINO is not padded, because its logits are per token and its text attends to the image.
        pads = self.pipeline.model.config.model_type.startswith("owl")
        return Batching(self.pipeline.model, text_padding(self.pipeline.tokenizer) if pads else None)

    def answer(self, given: Given[Any], notes: Notes) -> Any:
        return self.pipeline(read_image(given.value, given.where), **given.parameters.given())


class ImageSegmentation(ImagePipeline):
    tasks: ClassVar = {"image-segmentation": "@photo.jpg"}
    parameters = SegmentationParameters

    def answer(self, given: Given[SegmentationParameters], notes: Notes) -> Any:
        pipeline, config = self.pipeline, self.pipeline.model.config
        subtask = given.parameters.subtask
        if subtask and not hasattr(pipeline.image_processor, f"post_process_{subtask}_segmentation"):
            raise BadInput(f"this model does not know the subtask {subtask}")
        inputs = pipeline.preprocess(read_image(given.value, given.where), **given.parameters.given("subtask"))
        ((height, width),) = inputs["target_size"]
        layers = max(config.num_labels, getattr(config, "num_queries", 1))
        scale = min(1, (max(1 << 20, _MAX_MASK_SCORES // layers) / (height * width)) ** 0.5)
        inputs["target_size"] = [(round(height * scale), round(width * scale))]
        segments = pipeline.postprocess(pipeline.forward(inputs), **given.parameters.given())
        # The masks are resized and encoded one at a time, since each is as large as the image.
        return [
            {**each, "mask": image_base64(each["mask"].resize((width, height), Image.Resampling.NEAREST))}
            for each in segments
        ]

    def finish(self, state: EachInputState, outputs: list[Any]) -> Any:
        if state.request.compat:
            for segment in (each for segments in outputs for each in segments if each["score"] is None):
                segment["score"] = 1
        return super().finish(state, outputs)
