"""Turns a loaded sentence-transformers model into a plain chain of modules, with no router and no adapter."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch

from tiffin.errors import StartupError


def modules_of(model: Any) -> list[Any]:
    """Returns the chain, without a cross-encoder's activation. Before version 5.4, a cross-encoder had no chain."""
    if not isinstance(model, torch.nn.Sequential):
        return []
    return [module for name, module in model.named_children() if name != "activation_fn"]


def keep_route(model: Any, role: str | None) -> dict[str, str]:
    """Leaves only the modules that the role goes through, or for None the first route's. Returns `Facts.routes`."""
    if not any(hasattr(module, "sub_modules") for module in modules_of(model)):
        return {}
    chains = {each: chain for each in ("", "document", "query") if (chain := _chain(model, each))}
    if not chains:
        raise StartupError("the model's Router has no default route, and none for queries or documents")
    model._modules = OrderedDict(chains[role or next(iter(chains))])
    return {each: next(first for first in chains if chains[first] == chain) for each, chain in chains.items()}


def _chain(model: Any, role: str) -> list[tuple[str, Any]]:
    """Watches the library encode a text, because its rules for choosing a route are private."""
    called: list[tuple[str, Any]] = []
    with ExitStack() as hooks, suppress(ValueError):  # The role may have no route.
        for name, module in _leaves(model, ""):
            hooks.enter_context(module.register_forward_pre_hook(lambda own, _, name=name: called.append((name, own))))
        model.encode(["water"], show_progress_bar=False, **({"task": role} if role else {}))
        return called
    return []


def _leaves(chain: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, module in chain.named_children():
        if not hasattr(module, "sub_modules"):
            yield prefix + name, module
            continue
        for at, route in enumerate(module.sub_modules.values()):
            yield from _leaves(route, f"{prefix}{name}_{at}_")


def merge_adapter(module: Any) -> None:
    """Merges a PEFT adapter into the weights, and puts the plain layers back under their own names."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    for name, child in list(module.named_children()):
        if isinstance(child, BaseTunerLayer):
            child.merge()
            setattr(module, name, child.get_base_layer())
        elif isinstance(child, ModulesToSaveWrapper):
            setattr(module, name, child.modules_to_save[child.active_adapters[0]])
        merge_adapter(getattr(module, name))
