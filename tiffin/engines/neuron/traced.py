"""Runs encoders and image models on Inferentia, as one pass that is compiled for one shape."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tiffin.engines.model import ModelSource
from tiffin.engines.neuron.cache import compiled_once, instance_type, optimum
from tiffin.engines.neuron.choice import is_compiled
from tiffin.engines.tokenization.parts import load_part
from tiffin.engines.torch.network import Tensors
from tiffin.errors import BadInput, StartupError

# Each class of transformers maps to its suffix and task in optimum-neuron, and whether its output is per token.
_KINDS = {
    "AutoModel": ("FeatureExtraction", "feature-extraction", True),
    "AutoModelForMaskedLM": ("MaskedLM", "fill-mask", True),
    "AutoModelForQuestionAnswering": ("QuestionAnswering", "question-answering", True),
    "AutoModelForSequenceClassification": ("SequenceClassification", "text-classification", False),
    "AutoModelForTokenClassification": ("TokenClassification", "token-classification", True),
    "AutoModelForImageClassification": ("ImageClassification", "image-classification", False),
    "AutoModelForSemanticSegmentation": ("SemanticSegmentation", "semantic-segmentation", False),
}


class FixedShape:
    """Cuts a batch into passes of the compiled shape, and pads each pass to that shape."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._shapes: Mapping[str, Sequence[int]] = model.input_static_shapes
        self.rows, self.length = next(iter(self._shapes.values()))[:2]

    def __call__(self, inputs: Tensors) -> Any:
        """Returns an output with the batch's rows, at the compiled length."""
        first = inputs[next(iter(self._shapes))]
        # A tokenizer may leave out token_type_ids, which are then zeros.
        whole = {name: self._widened(name, inputs.get(name, torch.zeros_like(first))) for name in self._shapes}
        outputs = []
        for start in range(0, len(first), self.rows):
            # Spare rows repeat a real one: a row that is all padding would divide by zero.
            rows = torch.arange(start, start + self.rows).clamp(max=len(first) - 1)
            outputs.append(self._model(**{name: tensor[rows] for name, tensor in whole.items()}))
        joined = {name: torch.cat([output[name] for output in outputs])[: len(first)] for name in outputs[0]}
        return type(outputs[0])(**joined)

    def _widened(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        given, wanted = list(tensor.shape[1:]), list(self._shapes[name][1:])
        if len(given) == 1 and given < wanted:
            filler = (getattr(self._model.config, "pad_token_id", None) or 0) if name == "input_ids" else 0
            return torch.nn.functional.pad(tensor, (0, wanted[0] - given[0]), value=filler)
        if given != wanted:
            raise BadInput(f"this input has the shape {given}, and the model is compiled for {wanted}")
        return tensor


def open_traced(source: ModelSource, class_name: str, task: str, library: str = "transformers") -> FixedShape:
    model_class, folder = optimum(class_name), source.folder
    if not is_compiled(folder):
        shapes = _shapes(source, task)

        def compile_into(draft: Path) -> None:
            optimum("main_export", "optimum.exporters.neuron")(
                model_name_or_path=str(source.folder),
                output=draft,
                compiler_kwargs={"auto_cast": None, "auto_cast_type": None, "instance_type": instance_type()},
                task=task,
                library_name=library,
                trust_remote_code=source.settings.hf_trust_remote_code,
                disable_neuron_cache=True,  # That cache is on the Hub.
                do_validation=False,
                **shapes,
            )

        folder = compiled_once(source, (task, library, shapes), compile_into)
    return FixedShape(model_class.from_pretrained(str(folder)))


def _shapes(source: ModelSource, task: str) -> dict[str, int]:
    assert source.static_shape
    rows, length = source.static_shape
    if task in ("image-classification", "semantic-segmentation"):
        from PIL import Image

        picture = load_part(source, "image_processor")(Image.new("RGB", (640, 480)), return_tensors="pt")
        sizes = picture["pixel_values"].shape[1:]
        return {"batch_size": rows, **dict(zip(("num_channels", "height", "width"), sizes, strict=True))}
    return {"batch_size": rows, "sequence_length": length}


def hollow_model(model_class: Any, config: Any) -> Any:
    """Makes a model of the class that the library's code expects. Its weights are never touched, so take no memory."""
    with torch.device("meta"):
        model = model_class.from_config(config)
    model.unloaded = []
    return model.to_empty(device="cpu").eval()


def traced_model(source: ModelSource, model_class: Any, config: Any) -> Any:
    """Returns a transformers model whose forward pass is the compiled one."""
    name = source.settings.model_name
    if model_class.__name__ not in _KINDS or config.is_encoder_decoder:
        raise StartupError(
            f"{name}, a {config.model_type} model, cannot run on Inferentia; HF_DEVICE=cpu would serve it"
        )
    kind, task, per_token = _KINDS[model_class.__name__]
    if is_compiled(source.folder) and (compiled_for := config.neuron.get("task") or task) != task:
        raise StartupError(f"{name} is compiled for {compiled_for}, not for {task}; check HF_TASK")
    run, model = open_traced(source, f"NeuronModelFor{kind}", task), hollow_model(model_class, config)

    def forward(**inputs: torch.Tensor) -> Any:
        output, length = run(inputs), inputs[model.main_input_name].shape[1]
        for each in output.keys() - {"pooler_output"} if per_token else ():
            output[each] = output[each][:, :length]
        return output

    model.forward, model.static_length = forward, run.length
    return model
