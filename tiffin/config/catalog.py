"""The models that a server may load, each with its settings."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from tiffin.config.config_file import read_config_file
from tiffin.config.settings import Settings, read_settings, users_path
from tiffin.errors import StartupError, quoted
from tiffin.messages import PackedRequest

# The dispatcher merges calls, so a request for a default model that may change carries that model's key itself.
KeyedRequest = tuple[int, int, bytes, str]
DispatchedRequest = PackedRequest | KeyedRequest

_FILE_ENDINGS = (".yaml", ".yml", ".json")
_PER_MODEL = {
    *(name for name in Settings.model_fields if name.startswith("hf_") and name != "hf_home"),
    "ignore_custom_handler", "default_top_k", "default_aggregation_strategy", "default_num_inference_steps",
    "default_guidance_scale", "discard_left", "omp_num_threads", "tiffin_auto_truncate", "tiffin_engine",
    "tiffin_max_batch_size", "tiffin_kv_cache_mb", "tiffin_precision",
}  # fmt: skip


class CatalogEntry(NamedTuple):
    name: str
    # The front asks for a model by its key. A changed entry of the file gets a new one, so the two never mix.
    key: str
    settings: Settings


def has_main_model(settings: Settings) -> bool:
    """Returns whether there is a model besides those of TIFFIN_MODELS."""
    return bool(not settings.tiffin_models or settings.hf_model_id or settings.hf_model_dir or settings.has_cloud_model)


def answered_tasks(description: dict[str, Any]) -> list[str]:
    """Returns the tasks of the routes that a loaded model answers, with "chat" if it has a chat template."""
    own = [] if description["custom_code"] else [description["task"], *description["other_tasks"]]
    return own + ["text-generation"] * description["streams"] + ["chat"] * description["chats"]


def catalog_file(settings: Settings) -> Path | None:
    """Returns the file that TIFFIN_MODELS names, or None if it is a list of ids."""
    given = settings.tiffin_models or ""
    return users_path(given) if Path(given).suffix.lower() in _FILE_ENDINGS and "," not in given else None


def read_catalog(settings: Settings) -> dict[str, Settings]:
    """Returns each model's settings by the name that requests use, the default first. Raises StartupError."""
    return {entry.name: entry.settings for entry in catalog_entries(settings)}


def catalog_entries(settings: Settings, data: bytes | None = None) -> list[CatalogEntry]:
    """Returns the models, the default first. `data` is the file's content, if that has been read."""
    main, path = settings.model_name, catalog_file(settings)
    catalog = {main: CatalogEntry(main, main, settings)} if has_main_model(settings) else {}
    shared = dict(settings) | {"aip_storage_uri": None, "azureml_model_dir": None, "azureml_entry_script": None}
    if catalog:
        shared |= {"hf_model_id": None, "hf_model_dir": None, "hf_task": None, "hf_revision": None}
        shared["sagemaker_program"] = None
    for name, given in _entries(settings.tiffin_models, path, data).items() if settings.tiffin_models else ():
        if name not in catalog:
            own = _variables(name, given)
            key = f"{name}@{hashlib.sha256(repr(sorted(own.items())).encode()).hexdigest()[:16]}" if path else name
            catalog[name] = CatalogEntry(name, key, _settings_of(name, shared, own))
        elif given:
            raise StartupError(f"TIFFIN_MODELS has settings for {name}, which the environment already sets up")
    return list(catalog.values())


def _entries(given: str, path: Path | None, data: bytes | None) -> dict[str, Any]:
    found = read_config_file("TIFFIN_MODELS", path, data) if path else [x for x in given.split(",") if x.strip()]
    if isinstance(found, list) and all(isinstance(name, str) for name in found):
        found = dict.fromkeys(found)
    if not isinstance(found, dict) or not found or not all(str(name).strip() for name in found):
        raise StartupError(f"TIFFIN_MODELS={given} must list ids, or map each model's name to its variables")
    return {str(name).strip(): own for name, own in found.items()}


def _variables(name: str, given: Any) -> dict[str, Any]:
    given = {"hf_model_id": given} if isinstance(given, str) else given or {}
    if not isinstance(given, dict):
        raise StartupError(f"TIFFIN_MODELS: {name} must have an id, or a map of variables such as HF_TASK")
    # YAML reads a GPU's number or a revision as a number.
    own = {str(key).lower(): x if isinstance(x, dict) else str(x) for key, x in given.items() if x not in (None, "")}
    if unknown := own.keys() - _PER_MODEL:
        allowed = ", ".join(sorted(_PER_MODEL)).upper()
        raise StartupError(f"TIFFIN_MODELS: {name} cannot set {quoted(min(unknown).upper())}; allowed: {allowed}")
    return own


def _settings_of(name: str, shared: dict[str, Any], own: dict[str, Any]) -> Settings:
    for unset in ({"hf_token": None, "hf_hub_token": None}, {"hf_device": "auto", "hf_device_map": None}):
        if own.keys() & unset.keys():  # Setting one variable of the pair unsets the other.
            shared = shared | unset
    try:
        return read_settings(**{**shared, "hf_model_id": None if "hf_model_dir" in own else name, **own})
    except StartupError as error:
        raise StartupError(f"TIFFIN_MODELS: {name}: {error}") from None
