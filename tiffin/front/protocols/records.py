"""Answers the many records of one call, as SageMaker's and Vertex AI's batch jobs send them."""

from collections.abc import Callable
from typing import Any

from tiffin.errors import BadInput
from tiffin.front.context import RequestContext
from tiffin.front.responses.results import marked
from tiffin.messages import Reply, Request


async def answer_each(
    context: RequestContext, records: list[Any], read: Callable[[Any], Request], noun: str
) -> list[Any]:
    """Returns each record's result. A bad one gets its error in its place, since a refusal would fail the others.

    A record that could not be parsed is passed as its BadInput.
    """
    requests, refused = [], {}
    for index, record in enumerate(records):
        try:
            if isinstance(record, BadInput):
                raise record
            requests.append(read(record))
        except BadInput as error:
            refused[index] = Reply(error=error)
    answered = iter(await context.ask_each(requests))
    replies = [refused.get(index) or next(answered) for index in range(len(records))]
    # Otherwise a job of the wrong format would complete.
    if replies and (first := replies[0].error) and all(reply.error for reply in replies):
        others = f"; all {len(replies)} {noun} of the call failed" if replies[1:] else ""
        raise type(first)(f"{noun}[0]: {first}{others}")
    return [{"error": str(reply.error)} if reply.error else marked(reply) for reply in replies]
