"""Adds up the tokens of a stored batch, for the `usage` of OpenAI's batch object."""

import json
from collections import Counter

from tiffin.jobs.journal import Journal
from tiffin.messages import Json

# SQLite picks the field out, so that a batch's vectors are not parsed under the interpreter's lock.
_USAGES = "SELECT json_extract(CAST(body AS TEXT), '$.usage') FROM answers WHERE error IS NULL"


def batch_usage(endpoint: str, journal: Journal) -> Json | None:
    """Returns the sum of the answers' own `usage`, or None if none of them has one."""
    if endpoint == "/predict":  # Custom code may use the name for anything.
        return None
    total: Counter[str] = Counter()
    with journal.transaction() as sql:
        for (text,) in sql.execute(_USAGES):
            if text:
                total.update(_counts(json.loads(text)))
    if not total:
        return None
    return {
        "input_tokens": total["input"],
        "input_tokens_details": {"cached_tokens": total["cached"]},
        "output_tokens": total["output"],
        "output_tokens_details": {"reasoning_tokens": total["reasoning"]},
        "total_tokens": total["input"] + total["output"],
    }


def _counts(usage: Json) -> dict[str, int]:
    # /v1/responses says input and output, where the older routes say prompt and completion.
    read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    return {
        "input": usage[f"{read}_tokens"],
        "cached": usage.get(f"{read}_tokens_details", {}).get("cached_tokens", 0),
        "output": usage.get(f"{written}_tokens", 0),
        "reasoning": usage.get(f"{written}_tokens_details", {}).get("reasoning_tokens", 0),
    }
