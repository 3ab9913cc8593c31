"""OpenAI's transcriptions, translations and speech."""

import html
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from tiffin.errors import BadInput
from tiffin.formats.jsons import scalar
from tiffin.formats.media_types import FORM_TYPE
from tiffin.front.bodies.fields import Fields
from tiffin.front.bodies.forms import read_form
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai.routes import envelope
from tiffin.front.reference.openapi import takes
from tiffin.messages import AUDIO_TYPES, MAX_MEDIA_BODY_BYTES, Blob, Request


class _TranscriptBody(Fields):
    language: str = ""
    prompt: str = ""
    temperature: float = Field(0, ge=0, le=2)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field([])
    stream: bool = False


class _SpeechBody(Fields):
    input: str
    voice: Any = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    stream_format: Literal["audio"] = "audio"


@takes(_TranscriptBody, FORM_TYPE, tasks=("automatic-speech-recognition",))
@model_route(envelope)
async def transcriptions(context: RequestContext) -> Any:
    """OpenAI's transcriptions."""
    return await _transcript(context, {})


@takes(_TranscriptBody, FORM_TYPE, tasks=("automatic-speech-recognition",))
@model_route(envelope)
async def translations(context: RequestContext) -> Any:
    """OpenAI's translations of speech into English."""
    return await _transcript(context, {"task": "translate"})


async def _transcript(context: RequestContext, options: dict[str, Any]) -> Any:
    fields, files = await read_form(context.http, MAX_MEDIA_BODY_BYTES)
    if [file.field for file in files] != ["file"]:
        raise BadInput('the form needs one file, named "file"')
    granularities = fields.pop("timestamp_granularities[]", []) + fields.pop("timestamp_granularities", [])
    given = {name: values[-1] for name, values in fields.items()}
    body = _TranscriptBody.parse({**given, "timestamp_granularities": granularities})
    if body.stream:
        raise BadInput("a transcript cannot be streamed; leave out the field 'stream'")

    await context.choose_model(body.model)
    timed = body.response_format not in ("json", "text")
    parameters = {
        **{name: scalar(value) for name, value in body.rest.items()},
        **options,
        "language": body.language or None,
        "prompt": body.prompt or None,
        "temperature": body.temperature or None,
        "return_timestamps": "word" if timed and "word" in granularities else timed,
    }
    request = Request(Blob(files.pop().data), parameters, task="automatic-speech-recognition", detailed=timed)
    result = await context.ask(request)

    text = result["text"].strip()
    if body.response_format == "json":
        return {"text": text}
    if body.response_format == "verbose_json":
        return {"task": options.get("task", "transcribe"), **result, "text": text}
    lines = [text] if body.response_format == "text" else _subtitles(result["segments"], body.response_format)
    return Blob("".join(line + "\n" for line in lines).encode(), "text/plain; charset=utf-8")


def _subtitles(segments: list[dict[str, Any]], kind: str) -> Iterator[str]:
    if kind == "vtt":
        yield "WEBVTT\n"
    point = "." if kind == "vtt" else ","
    for number, segment in enumerate((each for each in segments if each["text"].strip()), 1):
        text = " ".join(segment["text"].split())  # A blank line would end the cue.
        if kind == "srt":
            yield str(number)
        yield f"{_clock(segment['start'], point)} --> {_clock(segment['end'], point)}"
        yield (html.escape(text, quote=False) if kind == "vtt" else text.replace("-->", "->")) + "\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


@takes(_SpeechBody, tasks=("text-to-speech",), example={"input": "Good morning."})
@model_route(envelope)
async def speech(context: RequestContext) -> Blob:
    """OpenAI's text to speech."""
    body = await _SpeechBody.read_for(context)
    parameters = body.rest
    if str(body.voice).isdecimal():  # Clients must send a voice, and OpenAI's names mean the default one.
        parameters["speaker_id"] = body.voice
    if body.speed != 1:
        parameters["speed"] = body.speed
    accept = next(name for name, kind in AUDIO_TYPES.items() if kind == body.response_format)
    return await context.ask(Request(body.input, parameters, task="text-to-speech", accept=accept))
