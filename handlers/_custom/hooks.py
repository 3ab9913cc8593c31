"""Runs SageMaker's hooks, and the array hooks, whose items are batched across requests."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import orjson

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput, StartupError, TooLarge, quoted
from tiffin.formats.bodies import Rows, decode_body, is_untyped_json, parameters_of
from tiffin.formats.media_types import media_type
from tiffin.formats.text import decode_text
from tiffin.messages import ANY_TYPE, JSON, MAX_INPUTS, Blob, Request
from tiffin.runner.handler import Handler, Item

from .foreign import ForeignHandler, one_for_each, opened, serialized, their_code


class Hooks:
    """The hook functions of a module, each of which may take a trailing `context`."""

    def __init__(self, module: ModuleType, source: ModelSource) -> None:
        self._module = module
        gpu = int(source.device.removeprefix("cuda:")) if source.device.startswith("cuda:") else None
        properties = {"model_dir": str(source.folder), "gpu_id": gpu}
        self._context = SimpleNamespace(model_name=source.settings.model_name, system_properties=properties)

    def has(self, *names: str) -> bool:
        return any(hasattr(self._module, name) for name in names)

    def call(self, name: str, *arguments: Any) -> Any:
        hook = getattr(self._module, name)
        later = list(inspect.signature(hook).parameters.values())[len(arguments) :]
        wants_context = bool(later) and (later[0].name == "context" or later[0].default is later[0].empty)
        if wants_context and later[0].kind in (later[0].POSITIONAL_ONLY, later[0].POSITIONAL_OR_KEYWORD):
            return hook(*arguments, self._context)
        return hook(*arguments)

    def read(self, name: str, body: Blob) -> Any:
        if not self.has(name):
            return opened(decode_body(body.data, body.media_type, takes_media=True))
        arguments = raw_arguments(body)
        with their_code():
            return self.call(name, *arguments)

    def write(self, name: str, result: Any, accept: str) -> Blob | None:
        if not self.has(name):
            return serialized(result, accept)
        with their_code():
            return as_response(self.call(name, result, accept), accept)


def raw_arguments(body: Blob) -> tuple[str | bytes, str]:
    """Returns the body, as a string if it is text, and its type without the parameters that hooks do not expect."""
    name, parameters = media_type(body.media_type)
    name = JSON if is_untyped_json(body.data, name) else name
    if name.startswith("text/") or "json" in name:
        return decode_text(body.data, parameters.get("charset")), name
    return body.data, body.media_type if name.startswith("multipart/") else name


def as_response(output: Any, accept: str) -> Blob | None:
    if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], str) and "/" in output[1]:
        output, accept = output  # The hook has named its own content type.
    if isinstance(output, str | bytes | bytearray):
        return Blob(output.encode() if isinstance(output, str) else bytes(output), accept)
    return serialized(output, JSON)


def open_hooks(
    module: ModuleType,
    source: ModelSource,
    task_of: Callable[[ModelSource], str],
    open_own: Callable[[ModelSource], tuple[Handler[Any], str]],
) -> Handler[Any]:
    hooks = Hooks(module, source)
    if hooks.has("transform_fn") and hooks.has("input_fn", "predict_fn", "output_fn"):
        raise StartupError(f"{module.__file__} has transform_fn, so it cannot have input_fn, predict_fn or output_fn")
    if hooks.has("input_array_fn", "output_array_fn") and not hooks.has("predict_array_fn"):
        raise StartupError(f"{module.__file__} has array hooks, but no predict_array_fn")
    if not hooks.has("model_fn", "predict_fn", "transform_fn", "predict_array_fn"):
        return HooksAroundHandler(hooks, *open_own(source))
    if hooks.has("model_fn"):
        model = hooks.call("model_fn", str(source.folder))
    else:
        from transformers import pipeline

        trusted = source.settings.hf_trust_remote_code
        model = pipeline(task_of(source), str(source.folder), device=source.device, trust_remote_code=trusted)
    if hooks.has("warm_up"):
        hooks.call("warm_up", model)
    return (ArrayHooks if hooks.has("predict_array_fn") else PlainHooks)(source, hooks, model)


class PlainHooks(ForeignHandler[str]):
    reads = "raw"
    answer_types = (ANY_TYPE,)

    def __init__(self, source: ModelSource, hooks: Hooks, model: Any) -> None:
        super().__init__(source)
        self.hooks = hooks
        self.model = model

    def prepare(self, request: Request) -> tuple[Iterable[Item], str]:
        return [Item(request, 1, object())], request.accept

    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        return [self._response(item.data.inputs, item.data.accept) for item in items]

    def _response(self, body: Blob, accept: str) -> Blob | None:
        hooks = self.hooks
        with their_code():
            if hooks.has("transform_fn"):
                return as_response(hooks.call("transform_fn", self.model, *raw_arguments(body), accept), accept)
            data = hooks.read("input_fn", body)
            if hooks.has("predict_fn"):
                result = hooks.call("predict_fn", data, self.model)
            else:
                inputs, parameters = _inputs_and_parameters(data)
                result = self.model(inputs, **parameters)
        return hooks.write("output_fn", result, accept)

    def finish(self, state: str, outputs: list[Any]) -> Any:
        return outputs[0]


class ArrayHooks(PlainHooks):
    batches = True

    def prepare(self, request: Request) -> tuple[Iterable[Item], str]:
        items = self.hooks.read("input_array_fn", request.inputs)
        if not self.hooks.has("input_array_fn"):
            inputs, parameters = _inputs_and_parameters(items)
            if given := [name for name, value in parameters.items() if value is not None]:
                raise BadInput(
                    f"the parameter {quoted(given[0])} cannot be used: "
                    "this model's predict_array_fn gets only the inputs, and it has no input_array_fn to read others"
                )
            items = inputs if isinstance(inputs, list) else [inputs]
        with their_code():
            items = list(items)
        if len(items) > MAX_INPUTS:
            raise TooLarge(f"a request may hold {MAX_INPUTS} inputs, and this has {len(items)}")
        return (Item(each, 1) for each in items), request.accept

    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        def predict() -> Any:  # The hook gets copies, because a batch that fails is run again in halves.
            return self.hooks.call("predict_array_fn", [deepcopy(item.data) for item in items], self.model)

        return [(result,) for result in one_for_each(predict, len(items), "predict_array_fn")]

    def finish(self, state: str, outputs: list[Any]) -> Any:
        return self.hooks.write("output_array_fn", [result for (result,) in outputs], state)


class HooksAroundHandler(Handler[tuple[Any, str]]):
    """A handler for code that has only input_fn or output_fn. Our own handler runs the model, in batches."""

    reads = "raw"
    answer_types = (ANY_TYPE,)
    takes_media = True
    slow = True

    def __init__(self, hooks: Hooks, own: Handler[Any], task: str) -> None:
        self._hooks = hooks
        self._own = own
        self._task = task
        self.costs = own.costs

    def describe(self) -> dict[str, Any]:
        return self._own.describe()

    def prepare(self, request: Request) -> tuple[Iterable[Item], tuple[Any, str]]:
        inputs, parameters = _inputs_and_parameters(self._hooks.read("input_fn", request.inputs))
        if isinstance(inputs, Rows):
            inputs, request.rows = list(inputs), True
        we_encode = request.accept in self._own.answer_types and not self._hooks.has("output_fn")
        own = replace(request, inputs=inputs, parameters=parameters, task=self._task)
        items, state = self._own.prepare(own if we_encode else replace(own, accept=JSON))
        return items, (state, request.accept)

    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        return self._own.compute(items)

    def finish(self, state: tuple[Any, str], outputs: list[Any]) -> Any:
        result = self._own.finish(state[0], outputs)
        if isinstance(result, Blob):
            return result
        # The round trip through JSON turns arrays into lists, which is what a pipeline would give the hook.
        as_lists = orjson.loads(orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY))
        return self._hooks.write("output_fn", as_lists, state[1])


def _inputs_and_parameters(data: Any) -> tuple[Any, dict[str, Any]]:
    if not isinstance(data, dict):
        return data, {}
    rest = {key: value for key, value in data.items() if key != "parameters"}
    return rest.get("inputs", rest), parameters_of(data)
