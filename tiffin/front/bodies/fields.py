"""Checks the fields of other servers' protocols."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request as HttpRequest

from tiffin.errors import invalid_field
from tiffin.formats.jsons import json_object
from tiffin.front.bodies.parsing import read_text
from tiffin.front.context import RequestContext


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow")  # The handler takes or refuses the other fields, such as prompt_name.

    passed_on: ClassVar[set[str]] = set()  # These go to the handler too, and are declared so that /docs shows them.

    model: str | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            raise invalid_field(error, "field", cls.model_fields) from None

    @classmethod
    async def read(cls, http: HttpRequest, takes_media: bool = False) -> Self:
        return cls.parse(json_object(await read_text(http, takes_media)))

    @classmethod
    async def read_for(cls, context: RequestContext, takes_media: bool = False) -> Self:
        """Reads the body, and points the request context at the model that the body names."""
        body = await cls.read(context.http, takes_media)
        await context.choose_model(body.model, body.tasks())
        return body

    def tasks(self) -> tuple[str, ...]:
        """Returns the tasks whose models can answer this body, if those are fewer than its route's."""
        return ()

    @property
    def rest(self) -> dict[str, Any]:
        return (self.model_extra or {}) | {name: getattr(self, name) for name in self.passed_on & self.model_fields_set}
