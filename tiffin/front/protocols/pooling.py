"""The fields that vLLM takes on all its routes for vectors and scores."""

from typing import Any

from pydantic import Field

from tiffin.errors import BadInput
from tiffin.front.bodies.fields import Fields
from tiffin.front.context import RequestContext


class PoolingFields(Fields):
    truncate_prompt_tokens: int | None = Field(None, description="Cuts to this many tokens. -1 is the model's limit")
    use_activation: bool | None = Field(None, description="If this is false, scores are raw and vectors not normalized")
    # None of these changes an answer.
    priority: int | None = None
    request_id: str | None = None
    cache_salt: str | None = None

    async def truncation(self, context: RequestContext) -> dict[str, Any]:
        """Returns the handler's parameters for `truncate_prompt_tokens`."""
        if (count := self.truncate_prompt_tokens) is None:
            return {}
        limit = (await context.description()).get("max_input_length")
        if count != -1 and not 0 < count <= (limit or count):
            allowed = f"from 1 to the model's limit of {limit}" if limit else "at least 1"
            raise BadInput(f"truncate_prompt_tokens must be -1, or {allowed}")
        return {"truncation": True, "max_length": limit if count == -1 else count}
