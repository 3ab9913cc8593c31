"""The models that a server may load, each with its settings."""

from typing import Any

from tiffin.config.config_file import read_config_file
from tiffin.config.settings import Settings, read_settings, users_path
from tiffin.errors import StartupError, quoted

_FILE_ENDINGS = (".yaml", ".yml", ".json")
_PER_MODEL = {
    *(name for name in Settings.model_fields if name.startswith("hf_") and name != "hf_home"),
    "ignore_custom_handler", "default_top_k", "default_aggregation_strategy", "default_num_inference_steps",
    "default_guidance_scale", "discard_left", "omp_num_threads", "tiffin_auto_truncate", "tiffin_engine",
    "tiffin_max_batch_size", "tiffin_kv_cache_mb", "tiffin_precision",
}  # fmt: skip


def has_main_model(settings: Settings) -> bool:
    """Returns whether there is a model besides those of TIFFIN_MODELS."""
    return bool(not settings.tiffin_models or settings.hf_model_id or settings.hf_model_dir or settings.has_cloud_model)


def read_catalog(settings: Settings) -> dict[str, Settings]:
    """Returns each model's settings by the name that requests use, the default first. Raises StartupError."""
    catalog = {settings.model_name: settings} if has_main_model(settings) else {}
    shared = dict(settings) | {"aip_storage_uri": None, "azureml_model_dir": None, "azureml_entry_script": None}
    if catalog:
        shared |= {"hf_model_id": None, "hf_model_dir": None, "hf_task": None, "hf_revision": None}
        shared["sagemaker_program"] = None
    for name, own in _entries(settings.tiffin_models).items() if settings.tiffin_models else ():
        if name not in catalog:
            catalog[name] = _settings_of(name, shared, own)
        elif own:
            raise StartupError(f"TIFFIN_MODELS has settings for {name}, which the environment already sets up")
    return catalog


def _entries(given: str) -> dict[str, Any]:
    path = users_path(given)
    found: Any = [name for name in given.split(",") if name.strip()]
    if path.suffix.lower() in _FILE_ENDINGS and "," not in given:
        found = read_config_file("TIFFIN_MODELS", path)
    if isinstance(found, list) and all(isinstance(name, str) for name in found):
        found = dict.fromkeys(found)
    if not isinstance(found, dict) or not found or not all(str(name).strip() for name in found):
        raise StartupError(f"TIFFIN_MODELS={given} must list ids, or map each model's name to its variables")
    return {str(name).strip(): own for name, own in found.items()}


def _settings_of(name: str, shared: dict[str, Any], given: Any) -> Settings:
    given = {"hf_model_id": given} if isinstance(given, str) else given or {}
    if not isinstance(given, dict):
        raise StartupError(f"TIFFIN_MODELS: {name} must have an id, or a map of variables such as HF_TASK")
    # YAML reads a GPU's number or a revision as a number.
    own = {str(key).lower(): x if isinstance(x, dict) else str(x) for key, x in given.items() if x not in (None, "")}
    if unknown := own.keys() - _PER_MODEL:
        allowed = ", ".join(sorted(_PER_MODEL)).upper()
        raise StartupError(f"TIFFIN_MODELS: {name} cannot set {quoted(min(unknown).upper())}; allowed: {allowed}")
    for unset in ({"hf_token": None, "hf_hub_token": None}, {"hf_device": "auto", "hf_device_map": None}):
        if own.keys() & unset.keys():  # Setting one variable of the pair unsets the other.
            shared = shared | unset
    try:
        return read_settings(**{**shared, "hf_model_id": None if "hf_model_dir" in own else name, **own})
    except StartupError as error:
        raise StartupError(f"TIFFIN_MODELS: {name}: {error}") from None
