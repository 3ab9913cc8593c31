"""These call a server with OpenAI's client."""

import openai

from tests.helpers.files import MEDIA


def transcribe(server, name="station.mp3", **options):
    return client_of(server).audio.transcriptions.create(model="whisper-1", file=MEDIA / name, **options)


def complete(client, prompt, **options):
    return client.completions.create(**{"model": "any", "prompt": prompt, "temperature": 0, **options})


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)
