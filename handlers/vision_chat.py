"""Serves image-text-to-text, whose input is a prompt or a conversation with images."""

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, TooLarge, quoted
from tiffin.media.images import read_image
from tiffin.messages import Request
from tiffin.runner.generation import Assignment

from ._generation import GenerateParameters
from ._inputs import Given, string, unlisted, wrong_shape
from ._intercepted import EachInput, Notes, callers_fault
from ._llm import tgi
from ._llm.chat import for_template, is_chat
from ._llm.handler import GenerationRequest, LanguageHandler, library_option
from ._llm.parameters import LanguageParameters
from ._llm.pipeline_answers import PausedInput, PipelineAnswers
from ._llm.template import ChatTemplate

if TYPE_CHECKING:
    from tiffin.engines.pipelines.generation import GenerationBatching

_MAX_IMAGES = 32
_MAX_CHARACTERS = 1 << 20
_IMAGE_KEYS = ("image", "url", "base64", "path", "image_url")


class VisionChatParameters(GenerateParameters):
    synonyms: ClassVar = {"prompt": "text", "messages": "text"}

    text: str | list[dict[str, Any]] = Field(min_length=1)
    return_full_text: bool = True
    continue_final_message: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    skip_special_tokens: bool | None = None


class VisionChat(LanguageHandler[Any], EachInput):
    tasks: ClassVar = {"image-text-to-text": "@photo.jpg"}
    example_parameters: ClassVar = {"text": "What is this?"}
    keys = ("images", "image")
    parameters = VisionChatParameters
    takes_media = True
    batching: "GenerationBatching"

    def load(self, source: ModelSource) -> None:
        from transformers import ImageTextToTextPipeline

        from tiffin.engines.generation.load import load_vision_language_model
        from tiffin.engines.pipelines.generation import GenerationBatching
        from tiffin.engines.tokenization.parts import load_part
        from tiffin.engines.torch.pretrained import load_config, load_pipeline

        if load_config(source).is_encoder_decoder:
            self._pipeline = load_pipeline(source, source.task)
        else:
            processor = load_part(source, "processor")
            path = load_vision_language_model(source, processor)
            device = {} if getattr(path.model, "hf_device_map", None) else {"device": path.model.device}
            self._pipeline = ImageTextToTextPipeline(path.model, processor=processor, task=source.task, **device)
            template = ChatTemplate(getattr(processor, "chat_template", None), partial(_render_texts, processor))
            self.start_engine(path, processor.tokenizer, template)
        self.batching = GenerationBatching(self._pipeline.model, self._pipeline.processor.tokenizer)

    def describe(self) -> dict[str, Any]:
        if not self.engine:
            return {**EachInput.describe(self), "engine_reason": "the model is an encoder-decoder that reads images"}
        if self.path.name == "general":  # The toolkit's route then goes to the library's `generate`.
            return super().describe() | {"batch_sharing": self.batching.level}
        return {**super().describe(), "tower_engine": self.path.tower_engine}

    def answers(self, task: str) -> bool:
        return task in self.tasks or (task == "text-generation" and self.engine is not None)

    def assign(self, request: Request) -> Assignment | None:
        if not request.detailed:
            return self._toolkit_assignment(request) if self.engine else None
        if not is_chat(request.inputs):
            raise BadInput("this model takes messages, on /v1/chat/completions")
        parameters = LanguageParameters.parse(request.parameters)
        return self.assignment(
            GenerationRequest(request, parameters, self.settings(request, parameters), [("messages", request.inputs)])
        )

    def _toolkit_assignment(self, request: Request) -> Assignment | None:
        """Leaves to the library the options that only it has, and what the general path would do no faster."""
        if self.path.name == "general" and not request.stream:
            return None
        given, single = self.read(request)
        asked = (each.parameters.given(*GenerateParameters.model_fields) for each in given)
        option = next(filter(None, (library_option(self.defaults | each) for each in asked)), "")
        if option and not request.stream:
            return None
        if option:
            raise BadInput(f"{option} cannot be combined with stream")
        answers = PipelineAnswers(self._resumed)
        states = answers.states((self._paused(request, each) for each in given), self.vocabulary)
        if not request.stream:
            return Assignment(
                states,
                lambda _: unlisted(answers.in_order(), single),
                background=request.background,
                on_choice=answers.take,
            )
        own = given[0].parameters if single else None
        if not own or (own.num_return_sequences or self.defaults.get("num_return_sequences", 1)) > 1:
            raise BadInput("a stream takes one input and one sequence")
        # As for a text model, a stream leaves the prompt out unless the caller asks for it.
        echoes = LanguageParameters.parse(own.model_dump(include={"return_full_text"}, exclude_unset=True))
        return Assignment(states, event=tgi.Events(GenerationRequest(request, echoes, {}, [("inputs", own.text)])))

    def _paused(self, request: Request, given: Given[VisionChatParameters]) -> PausedInput:
        """Runs the pipeline up to its call of `generate`, and reads that call as a prompt for the engine."""
        item = self.start(partial(self._plain_answer, given))
        settings = self.defaults | self.batching.settings(item.data.call, GenerateParameters.model_fields)
        parameters = LanguageParameters.parse(given.parameters.given("seed", "skip_special_tokens"))
        state = GenerationRequest(request, parameters, settings, [])
        prompt, _ = self.prompt(state, item.data.call, given.where)
        options = self.options(state)
        filler = settings.get("pad_token_id", next(iter(options.end_ids), 0))
        return PausedInput(item, prompt, options, state.draws, filler)

    def encode(self, value: Any, where: str, parameters: LanguageParameters) -> tuple[list[int], dict[str, Any]]:
        """Takes a conversation, or the pipeline's call of `generate`."""
        import torch

        given = self._processed(value, where, parameters) if is_chat(value) else value.arguments
        tensors = {name: each.cpu() for name, each in given.items() if isinstance(each, torch.Tensor)}
        tensors.pop("attention_mask", None)
        return tensors.pop("input_ids")[0].tolist(), tensors

    def _processed(self, value: Any, where: str, parameters: LanguageParameters) -> dict[str, Any]:
        from tiffin.engines.pipelines.intercept import ModelCall

        processor = self._pipeline.processor
        messages, options = for_template(value, parameters, self.template, where, keep_parts=True)
        turns = [own | turn for own, turn in zip(messages, _conversation(messages, [], where), strict=True)]
        images = _images_of(turns)
        with callers_fault():
            text = processor.apply_chat_template(turns, tokenize=False, **options)
        self.require_short(len(text), where)
        place = str(getattr(processor, "image_token", None) or "")
        spelled = place and any(place in part.get("text", "") for turn in turns for part in turn["content"])
        if spelled and text.count(place) != len(images):
            raise BadInput(f"{where} spells {quoted(place)}, which this model reads as the place of an image")
        framed = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        try:
            tensors = dict(
                processor(text=[text], images=images or None, add_special_tokens=framed, return_tensors="pt")
            )
        except ValueError as error:
            if "aspect ratio" not in str(error):  # Processors like Qwen's limit an image's aspect ratio.
                raise
            raise BadInput(f"an image in {where} is too narrow for this model: {error}") from error
        self.batching.fit(ModelCall("forward", {name: each for name, each in tensors.items() if name != "input_ids"}))
        return tensors

    def read(self, request: Request) -> tuple[list[Given[Any]], bool]:
        single = not isinstance(request.inputs, list) or _is_chat(request.inputs)
        has_text = any(name in request.parameters for name in ("text", "prompt", "messages"))
        objects = [_as_object(each, has_text) for each in ([request.inputs] if single else request.inputs)]
        return self.read_listed(request, objects, single)

    def answer(self, given: Given[VisionChatParameters], notes: Notes) -> Any:
        parameters, processor = given.parameters, self._pipeline.processor
        files = [] if given.value is None else given.value if isinstance(given.value, list) else [given.value]
        options = parameters.given(*VisionChatParameters.model_fields.keys() - GenerateParameters.model_fields.keys())
        text = options.pop("text")
        options["generate_kwargs"] = parameters.generate_options(self._pipeline.model)
        notes.seed = parameters.seed

        if not isinstance(text, str):
            notes.images = _images_of(chat := _conversation(text, files, given.where))
            results = self._pipeline(text=chat, **options)
            return [_with_own_messages(result, text) for result in results]
        if getattr(processor, "chat_template", None) and str(getattr(processor, "image_token", "")) not in text:
            # The caller has not placed the images, and the template knows where they go.
            turn = {"role": "user", "content": [*({"type": "image"} for _ in files), {"type": "text", "text": text}]}
            notes.images = _images_of(chat := _conversation([turn], files, given.where))
            results = self._pipeline(text=chat, **{**options, "return_full_text": False})
            start = text if parameters.return_full_text else ""
            return [{"input_text": text, "generated_text": start + each["generated_text"]} for each in results]
        _require_within_limits(len(files), len(text))
        notes.images = [read_image(file, f"{given.where}.images") for file in files]
        return self._pipeline(images=notes.images or None, text=text, **options)


def _render_texts(processor: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    """Applies a processor's template, which takes each message's content as a list of parts."""
    turns = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return processor.apply_chat_template(turns, **options)


def _is_chat(value: Any) -> bool:
    """Returns whether the value is a conversation. A list of objects with no role is a list of inputs."""
    return is_chat(value) and "role" in value[0]


def _as_object(value: Any, has_text: bool) -> Any:
    if isinstance(value, dict):
        return value if value.keys() & {"images", "image"} else {"images": None, **value}
    is_text = _is_chat(value) or (isinstance(value, str) and not has_text)
    return {"images": None, "text": value} if is_text else {"images": value}


def _conversation(messages: list[dict[str, Any]], files: list[Any], where: str) -> list[dict[str, Any]]:
    """Rebuilds the messages from known parts only, because the library would fetch any URL or path in them."""
    unplaced, turns = list(files), []
    for at, message in enumerate(messages):
        place, content = f"{where}: message {at}", message.get("content")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
            raise wrong_shape(f"{place}'s content", content, "a string or a list of parts")
        role = string(message.get("role"), f"{place}'s role")
        turns.append({"role": role, "content": [_part(part, unplaced, place) for part in parts]})
    if unplaced:
        raise BadInput(f'{where} has more images than its messages have parts {{"type": "image"}}')
    every = [part for turn in turns for part in turn["content"] if isinstance(part, dict)]
    pictures = [part for part in every if part["type"] == "image"]
    _require_within_limits(len(pictures), sum(len(part.get("text", "")) for part in every))
    for at, part in enumerate(pictures):
        part["image"] = read_image(part["image"], f"{where}: image {at}")
    return turns


def _images_of(turns: list[dict[str, Any]]) -> list[Any]:
    return [part["image"] for turn in turns for part in turn["content"] if part["type"] == "image"]


def _part(part: dict[str, Any], unplaced: list[Any], place: str) -> dict[str, Any]:
    kind = part.get("type")
    if kind == "text":
        return {"type": "text", "text": string(part.get("text"), f"{place}'s text")}
    if kind not in ("image", "image_url"):
        raise BadInput(f"{place} has a part of type {quoted(kind)}; allowed: text, image, image_url")
    file = next((part[key] for key in _IMAGE_KEYS if part.get(key)), None)
    if file is None and not unplaced:
        raise BadInput(f"{place} has a place for an image, but no image is left for it")
    return {"type": "image", "image": file.get("url") if isinstance(file, dict) else file or unplaced.pop(0)}


def _require_within_limits(images: int, characters: int) -> None:
    if images > _MAX_IMAGES or characters > _MAX_CHARACTERS:
        raise TooLarge(f"a prompt may hold {_MAX_IMAGES} images and {_MAX_CHARACTERS} characters")


def _with_own_messages(result: dict[str, Any], messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Puts the caller's messages back in a result, since the library echoes the ones that we rebuilt."""
    generated = result["generated_text"]
    if isinstance(generated, list):
        generated = [*messages[: len(generated) - 1], generated[-1]]
    return {"input_text": messages, "generated_text": generated}
