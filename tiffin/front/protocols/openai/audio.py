"""OpenAI's transcriptions, translations and speech."""

import html
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from tiffin.errors import BadInput, quoted
from tiffin.formats.jsons import scalar
from tiffin.formats.media_types import FORM_TYPE
from tiffin.front.bodies.fields import Fields
from tiffin.front.bodies.forms import read_form
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.openai.routes import envelope
from tiffin.front.reference.openapi import takes
from tiffin.messages import AUDIO_TYPES, MAX_MEDIA_BODY_BYTES, Blob, Request

_LISTS = ("timestamp_granularities", "keywords", "languages")
# The key is the start of a field's name in the form.
_REFUSED = {
    "include": "a transcript has no log probabilities for single tokens",
    "known_speaker_": "speakers are not told apart",
    "chunking_strategy[": "the search for pauses has no settings",
}


class _TranscriptBody(Fields):
    language: str = ""
    languages: list[str] = Field([], description="A list of one is the same as language")
    prompt: str = ""
    keywords: list[str] = Field([], description="These are added to the prompt")
    chunking_strategy: Literal["auto"] = "auto"  # A long recording is always cut into windows.
    temperature: float = Field(0, ge=0, le=2)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field([])
    stream: bool = False


class _SpeechBody(Fields):
    input: str
    voice: Any = None
    instructions: str = ""  # No speech model that we run reads these, as OpenAI's tts-1 does not.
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
    body = _read_fields(fields)
    await context.choose_model(body.model)
    timed = body.response_format not in ("json", "text")
    parameters = {
        **{name: scalar(value) for name, value in body.rest.items()},
        **options,
        "language": body.language or next(iter(body.languages), None),
        "prompt": " ".join(filter(None, [body.prompt, ", ".join(body.keywords)])) or None,
        "temperature": body.temperature or None,
        "return_timestamps": "word" if timed and "word" in body.timestamp_granularities else timed,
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


def _read_fields(fields: dict[str, list[str]]) -> _TranscriptBody:
    lists = {name: fields.pop(f"{name}[]", []) + fields.pop(name, []) for name in _LISTS}
    if fields.get("chunking_strategy[type]") == ["server_vad"]:  # With no settings, this leaves the cuts to us.
        del fields["chunking_strategy[type]"]
    for start, reason in _REFUSED.items():
        if name := next((each for each in fields if each.startswith(start)), None):
            raise BadInput(f"{reason}, so leave out the field {quoted(name)}")
    body = _TranscriptBody.parse({name: values[-1] for name, values in fields.items()} | lists)
    if body.stream:
        raise BadInput("a transcript cannot be streamed; leave out the field 'stream'")
    if len({body.language, *body.languages} - {""}) > 1:
        raise BadInput("the fields 'language' and 'languages' may name one language; with none, it is detected")
    return body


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
    voice = body.voice.get("id") if isinstance(body.voice, dict) else body.voice
    if str(voice).isdecimal():  # Clients must send a voice, and OpenAI's names mean the default one.
        parameters["speaker_id"] = voice
    if body.speed != 1:
        parameters["speed"] = body.speed
    accept = next(name for name, kind in AUDIO_TYPES.items() if kind == body.response_format)
    return await context.ask(Request(body.input, parameters, task="text-to-speech", accept=accept))
