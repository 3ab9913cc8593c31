"""Decides whether this server's models are the ones that accepted a stored batch."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiffin.config.catalog import read_catalog
from tiffin.config.settings import Settings
from tiffin.errors import BadInput, Unloadable
from tiffin.front.gateway import Gateway
from tiffin.jobs import batch_files
from tiffin.jobs.fingerprint import fingerprint
from tiffin.jobs.store import Store
from tiffin.messages import Json


class Identities:
    """Computes digests in the model service, which has the files. Hashing is slow, so it waits for a first batch."""

    def __init__(self, settings: Settings) -> None:
        self._catalog = read_catalog(settings)
        self._known: dict[tuple[str, str], Json] = {}

    async def of(self, name: str, description: dict[str, Any]) -> Json:
        if "failure" in description:
            return description
        folder = Path(description["model_dir"])
        if (name, str(folder)) not in self._known:
            model = await asyncio.to_thread(fingerprint, description, self._catalog[name])
            # If the cache has only ever held one revision of a Hub model, the model's name alone identifies it.
            is_sole = folder.parent.name == "snapshots" and list(folder.parent.iterdir()) == [folder]
            is_plain = not description.get("base_dir") and not any(folder.rglob("*.py"))
            answers_alike = not (model.has_new_vectors or model.has_new_length)
            since = folder.stat().st_mtime if is_sole and is_plain and answers_alike else None
            self._known[name, str(folder)] = {"digest": model.digest, "sole_since": since}
        return self._known[name, str(folder)]


async def models_of(batch: Json, gateway: Gateway, store: Store) -> dict[str, str]:
    """Returns the digest of each model that the batch's lines use."""
    status, names = await gateway.poller.known_status(), {batch["model"]}
    if status.listed:
        names = await asyncio.to_thread(_named, store, batch, set(status.listed))
    return {name: (await _identity(gateway, name))["digest"] for name in sorted(names)}


async def obstacle(batch: Json, private: Json, gateway: Gateway) -> str | None:
    """Returns why this server must not answer the batch's lines, or None if it may."""
    status = await gateway.poller.known_status()
    if "models" not in private:  # Format 1 stored only the model's name.
        since = (await _identity(gateway, status.model_id))["sole_since"]
        if since and since <= batch["created_at"] + 1 and not status.listed and batch["endpoint"] != "/predict":
            return None
        return (
            f"an earlier Tiffin accepted it and kept only the name {batch['model']}, which may now give other answers; "
            "cancel it to get its finished rows, and send the others again"
        )
    for name, digest in private["models"].items():
        if name not in (status.listed or [status.model_id]) or (await _identity(gateway, name))["digest"] != digest:
            return (
                f"this server's {name} has other weights, code or settings than the one that accepted it; "
                "start that one again, or cancel the batch to get its finished rows"
            )
    return None


async def _identity(gateway: Gateway, name: str) -> Json:
    found = await gateway.model.call("identity", model=name)
    if failure := found.get("failure"):
        raise Unloadable(*failure)
    return found


def _named(store: Store, batch: Json, listed: set[str]) -> set[str]:
    found = set()
    with suppress(BadInput, KeyError, TypeError, AttributeError):  # A malformed file fails its validation later.
        for _, line in batch_files.requests(store, batch):
            name = line["body"].get("model") or batch["model"]
            found |= {name, f"/{name}"} & listed if isinstance(name, str) else set()
    return found
