"""Decides whether this server's models are the ones that accepted a stored batch."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiffin.config.settings import Settings
from tiffin.errors import BadInput, Unloadable
from tiffin.front.gateway import Gateway, Pin, listed_as, pin
from tiffin.front.reference.openapi import OWN_TASK
from tiffin.jobs import batch_files
from tiffin.jobs.fingerprint import fingerprint
from tiffin.jobs.store import Store
from tiffin.messages import Json, Status


class Identities:
    """Computes digests in the model service, which has the files. Hashing is slow, so it waits for a first batch."""

    def __init__(self, settings_of: Callable[[str], Settings]) -> None:
        self._settings_of = settings_of
        self._known: dict[str, tuple[Json, Json]] = {}  # Each has the description of the load that it is for.

    async def of(self, key: str, description: dict[str, Any]) -> Json:
        if "failure" in description:
            return description
        folder = Path(description["model_dir"])
        if key not in self._known or self._known[key][0] is not description:
            model = await asyncio.to_thread(fingerprint, description, self._settings_of(key))
            # If the cache has only ever held one revision of a Hub model, the model's name alone identifies it.
            is_sole = folder.parent.name == "snapshots" and list(folder.parent.iterdir()) == [folder]
            is_plain = not description.get("base_dir") and not any(folder.rglob("*.py"))
            answers_alike = not (model.has_new_vectors or model.has_new_length)
            since = folder.stat().st_mtime if is_sole and is_plain and answers_alike else None
            self._known[key] = description, {"digest": model.digest, "sole_since": since}
        return self._known[key][1]


async def models_of(batch: Json, tasks: tuple[str, ...], gateway: Gateway, store: Store) -> dict[str, str]:
    """Returns the digest of each model that the batch's lines use. `tasks` are those of its endpoint.

    It sets the batch's `model` to the one for lines that name none, so that no later list can send them elsewhere.
    """
    status = await gateway.poller.known_status()
    if not status.listed:
        return {batch["model"]: (await _identity(gateway, batch["model"]))["digest"]}
    if pinned := pin.get():
        clients = [pinned.client]
    elif OWN_TASK in tasks:  # Such a route does not read a body's `model`.
        clients = [gateway.default]
    else:
        listed = {name: gateway.client_of(name) for name in status.names}
        names = await asyncio.to_thread(_named, store, batch, set(listed))
        clients = [await gateway.client_that_answers(tasks)] if "" in names else []
        clients += [client for name, client in listed.items() if name in names]
    batch["model"] = clients[0].name if clients else batch["model"]
    return {each.name: (await _identity(gateway, each.key or each.name))["digest"] for each in clients}


def pin_of(batch: Json, private: Json, gateway: Gateway, status: Status) -> Pin:
    """Returns the batch's models as they are in the latest status. Its lines keep them through any reload."""
    named = {name: gateway.client_of(name) for name in private.get("models", ()) if name in status.names}
    own = gateway.client_of(batch["model"]) if batch["model"] in status.names else gateway.default
    return Pin(own, None if private.get("pinned") else named)


async def obstacle(batch: Json, private: Json, gateway: Gateway) -> str | None:
    """Returns why this server must not answer the batch's lines, or None if it may."""
    status = await gateway.poller.known_status()
    if "models" not in private:  # Format 1 stored only the model's name.
        since = (await _identity(gateway, status.key(status.model_id)))["sole_since"]
        if since and since <= batch["created_at"] + 1 and not status.listed and batch["endpoint"] != "/predict":
            return None
        return (
            f"an earlier Tiffin accepted it and kept only the name {batch['model']}, which may now give other answers; "
            "cancel it to get its finished rows, and send the others again"
        )
    for name, digest in private["models"].items():
        if name not in status.names or (await _identity(gateway, status.key(name)))["digest"] != digest:
            return (
                f"this server's {name} has other weights, code or settings than the one that accepted it; "
                "start that one again, or cancel the batch to get its finished rows"
            )
    return None


async def _identity(gateway: Gateway, key: str) -> Json:
    found = await gateway.model.call("identity", model=key)
    if failure := found.get("failure"):
        raise Unloadable(*failure)
    return found


def _named(store: Store, batch: Json, listed: set[str]) -> set[str]:
    """Returns the listed models that the lines name, with "" if a line names none."""
    found = set()
    with suppress(BadInput, KeyError, TypeError, AttributeError):  # A malformed file fails its validation later.
        for _, line in batch_files.requests(store, batch):
            if not (name := line["body"].get("model")):
                found.add("")
            elif isinstance(name, str) and (own := listed_as(name, listed)):
                found.add(own)
    return found
