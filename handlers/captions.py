"""Serves document-question-answering, and image-to-text and visual-question-answering, which transformers 5 dropped."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from tiffin.engines.model import ModelSource
from tiffin.engines.tokenization.parts import load_part
from tiffin.errors import BadInput
from tiffin.media.images import read_image

from ._generation import GenerateParameters
from ._inputs import Given
from ._intercepted import EachInput, Notes
from ._pictures import pixel_inputs

_MAX_TOKENS = 1 << 20

_CaptionText = Annotated[str, Field(max_length=100_000)]
_Place = Annotated[int, Field(ge=0, le=1000)]


class CaptionParameters(GenerateParameters):
    prompt: _CaptionText | None = None


class VisualQuestionParameters(GenerateParameters):
    question: _CaptionText
    padding: bool | str = False
    truncation: bool = False


class DocumentParameters(GenerateParameters):
    question: _CaptionText
    word_boxes: list[tuple[_CaptionText, tuple[_Place, _Place, _Place, _Place]]] | None = Field(
        None, max_length=100_000
    )
    lang: str | None = Field(None, pattern=r"^\w+(\+\w+)*$")
    doc_stride: int | None = Field(None, ge=0, le=_MAX_TOKENS)
    max_seq_len: int | None = Field(None, ge=1, le=_MAX_TOKENS)
    max_question_len: int | None = Field(None, ge=1)
    max_answer_len: int | None = Field(None, ge=1, le=_MAX_TOKENS)
    handle_impossible_answer: bool | None = None

    @field_validator("word_boxes")
    @classmethod
    def _corners(cls, words: list[tuple[str, tuple[int, ...]]]) -> Any:
        if any(left > right or top > bottom for _, (left, top, right, bottom) in words):
            raise ValueError("a box is [left, top, right, bottom], not a corner and a size")
        return words


class ImageAndText(EachInput):
    keys = ("image", "images")
    takes_media = True
    model_class: ClassVar[str]

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.batching import Batching, text_padding
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.torch.pretrained import load_model

        self.model = load_model(source, [self.model_class, "AutoModelForImageTextToText"])
        self.processor, self.tokenizer = load_part(source, "image_processor"), load_part(source, "tokenizer")
        if self.model.can_generate():
            # These models number their positions without regard to the mask, so padding would change their answers.
            self.batching = GenerationBatching(self.model, self.tokenizer, pads=False)
        else:
            self.batching = Batching(self.model, text_padding(self.tokenizer))

    def text_inputs(self, text: str, **options: Any) -> dict[str, Any]:
        return dict(self.tokenizer(text, return_tensors="pt", **options).to(self.model.device))

    def generated(self, inputs: dict[str, Any], parameters: GenerateParameters, notes: Notes) -> list[str]:
        notes.seed = parameters.seed
        inputs.pop("token_type_ids", None)
        if self.model.config.model_type == "blip" and (fixed := parameters.given("eos_token_id", "pad_token_id")):
            raise BadInput(f"this model sets its own {min(fixed)}; leave it out")
        output = self.model.generate(**inputs, **parameters.generate_options(self.model))
        return self.tokenizer.batch_decode(output, skip_special_tokens=True)


class ImageToText(ImageAndText):
    tasks: ClassVar = {"image-to-text": "@photo.jpg"}
    parameters = CaptionParameters
    model_class = "AutoModelForImageTextToText"

    def answer(self, given: Given[CaptionParameters], notes: Notes) -> Any:
        prompt, kind = given.parameters.prompt, self.model.config.model_type
        if prompt and kind == "vision-encoder-decoder":
            raise BadInput("this model takes no prompt")
        drawn = {"header_text": prompt} if prompt and kind == "pix2struct" else {}
        inputs = pixel_inputs(self.processor, self.model, read_image(given.value, given.where), **drawn)
        if prompt and kind == "git":  # GIT continues the prompt, so the prompt's end token is dropped.
            inputs["input_ids"] = self.text_inputs(prompt)["input_ids"][:, :-1]
        elif prompt and not drawn:
            inputs |= self.text_inputs(prompt)
        return [{"generated_text": text} for text in self.generated(inputs, given.parameters, notes)]


class VisualQuestionAnswering(ImageAndText):
    tasks: ClassVar = {"visual-question-answering": "@photo.jpg"}
    aliases: ClassVar = {"vqa": "visual-question-answering"}
    example_parameters: ClassVar = {"question": "What is this?"}
    parameters = VisualQuestionParameters
    model_class = "AutoModelForVisualQuestionAnswering"

    def answer(self, given: Given[VisualQuestionParameters], notes: Notes) -> Any:
        parameters = given.parameters
        image = read_image(given.value, given.where)
        # ViLT scales the long side down to a limit, and the short side may then vanish.
        if self.model.config.model_type == "vilt":
            longest = int(1333 / 800 * self.processor.size["shortest_edge"])
            if min(image.size) * longest < max(image.size) * self.processor.size_divisor:
                raise BadInput(f"{given.where} is {image.width}x{image.height}, which is too narrow for this model")
        inputs = pixel_inputs(self.processor, self.model, image)
        inputs |= self.text_inputs(parameters.question, truncation=parameters.truncation)
        if self.model.can_generate():
            return [{"answer": text.strip()} for text in self.generated(inputs, parameters, notes)]
        scores = self.model(**inputs).logits[0].float().sigmoid()
        best = scores.argsort(descending=True)[: parameters.top_k or 5].tolist()
        return [{"score": float(scores[at]), "answer": self.model.config.id2label[at]} for at in best]


class DocumentQuestionAnswering(EachInput):
    tasks: ClassVar = {"document-question-answering": "@page.png"}
    example_parameters: ClassVar = {"question": "What is the total?"}
    keys = ("image",)
    parameters = DocumentParameters
    takes_media = True

    def load(self, source: ModelSource) -> None:
        from tiffin.engines.pipelines.batching import Batching, text_padding
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.torch.pretrained import load_pipeline

        self._pipeline = pipeline = load_pipeline(source, source.task)
        if pipeline.model.can_generate():
            self.batching = GenerationBatching(pipeline.model, pipeline.tokenizer, pads=False)
        else:
            self.batching = Batching(pipeline.model, text_padding(pipeline.tokenizer, ("start_logits", "end_logits")))

    def answer(self, given: Given[DocumentParameters], notes: Notes) -> Any:
        parameters, model = given.parameters, self._pipeline.model
        inputs = parameters.given("question", "word_boxes")
        inputs["image"] = None if given.value is None else read_image(given.value, given.where)
        options = parameters.given(
            *DocumentParameters.model_fields.keys() - GenerateParameters.model_fields.keys() - inputs.keys()
        )
        reads_boxes = not model.can_generate() and parameters.word_boxes is not None
        if inputs["image"] is None and not reads_boxes:
            raise BadInput(f"{given.where} needs an image{'' if model.can_generate() else ', or word_boxes'}")
        self._require_room(parameters)
        options.pop("max_question_len", None)  # The library's own pipeline fails on this parameter.
        if model.can_generate():
            options |= {k: v for k, v in parameters.generate_options(model).items() if v is not None}
        notes.seed = parameters.seed
        try:
            return self._pipeline(inputs, **{**options, "top_k": parameters.top_k or 1})
        except (ImportError, OSError, ValueError) as error:
            if "tesseract" not in str(error).lower():
                raise
            raise BadInput("this server has no Tesseract to read the page: send word_boxes") from None

    def _require_room(self, parameters: DocumentParameters) -> None:
        """Raises BadInput unless a window holds the question, its overlap with the last window, and one new token."""
        tokenizer = self._pipeline.tokenizer
        question = len(tokenizer.tokenize(parameters.question))
        if question > (parameters.max_question_len or question):
            raise BadInput(f"the question has {question} tokens, which is more than max_question_len")
        if self._pipeline.model.can_generate():
            return
        window = parameters.max_seq_len or tokenizer.model_max_length
        stride = min(window // 2, 256) if parameters.doc_stride is None else parameters.doc_stride
        if question + stride + tokenizer.num_special_tokens_to_add(pair=True) >= window:
            raise BadInput(
                f"the question's {question} tokens and a doc_stride of {stride} leave no room for the page "
                f"in a max_seq_len of {window}"
            )
