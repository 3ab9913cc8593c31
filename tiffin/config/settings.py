"""Reads the environment's variables into one frozen object, and derives what follows from them."""

import difflib
import glob
import json
import os
import re
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, field_validator, model_validator

from tiffin.config.variables import (
    SERVER_ONLY,
    AccessSettings,
    CloudSettings,
    FileSettings,
    LifetimeSettings,
    ModelSettings,
    OverloadSettings,
    RequestSettings,
    SpeedSettings,
    TraceSettings,
)
from tiffin.errors import StartupError, quoted

DEFAULT_MODEL_DIR = Path("/opt/huggingface/model")
BAKED_MODEL_DIR = Path(__file__).parents[2] / "baked-model"  # in a bento
BAKED_SETTINGS = ".tiffin-settings.json"
RUN_DIR_VARIABLE = "TIFFIN_RUN_DIR"
START_DIR_VARIABLE = "TIFFIN_STARTED_IN"
NVIDIA_DEVICE_FILE = Path("/dev/nvidiactl")
GPU_BATCH_SIZE = 256
_DEFAULT_BATCH_SIZE = 64


class Settings(
    ModelSettings,
    SpeedSettings,
    RequestSettings,
    FileSettings,
    AccessSettings,
    OverloadSettings,
    LifetimeSettings,
    TraceSettings,
    CloudSettings,
):
    tiffin_run_dir: Path | None = None  # The supervisor sets this for its workers; users do not.
    tiffin_started_in: Path | None = None  # `tiffin serve` sets this, because its workers run in another folder.
    tiffin_triton_failure: str | None = None  # A model worker sets this if its runner died while trying Triton.

    @field_validator("*", mode="before")
    @classmethod
    def _strip(cls, value: Any) -> Any:
        # Env files saved on Windows leave a carriage return behind.
        return value.strip() if isinstance(value, str) else value

    @field_validator("tiffin_predict_route", "aip_health_route", "aip_predict_route")
    @classmethod
    def _route(cls, value: str | None) -> str | None:
        if value and not re.fullmatch(r"/[\w./:~@-]*", value):
            raise ValueError("use a path, such as /predictions/model")
        return value

    @field_validator(
        "hf_model_dir", "hf_home", "tiffin_cache_dir", "tiffin_data_dir", "tiffin_prompts", "azureml_model_dir"
    )
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and users_path(path)

    @model_validator(mode="after")
    def _one_placement(self) -> Self:
        if self.hf_device_map and self.hf_device != "auto":
            raise ValueError("set HF_DEVICE or HF_DEVICE_MAP, not both")
        return self

    @model_validator(mode="after")
    def _both_vertex_routes(self) -> Self:
        if self.on_vertex and not (self.aip_health_route and self.aip_predict_route):
            raise ValueError("AIP_MODE=PREDICTION needs AIP_HEALTH_ROUTE and AIP_PREDICT_ROUTE")
        return self

    @property
    def likely_device(self) -> str:
        """Guesses the device for the services, which must not load torch to find out."""
        if self.hf_device != "auto":
            return self.hf_device
        return "cuda" if self.hf_device_map != "cpu" and NVIDIA_DEVICE_FILE.exists() else "cpu"

    def max_batch_size(self, device: str | None = None) -> int:
        on_gpu = (device or self.likely_device).startswith("cuda")
        return self.tiffin_max_batch_size or (GPU_BATCH_SIZE if on_gpu else _DEFAULT_BATCH_SIZE)

    @property
    def on_vertex(self) -> bool:
        return self.aip_mode.upper() == "PREDICTION"

    @property
    def has_sagemaker_model(self) -> bool:
        return bool(glob.glob("*", root_dir=self.sagemaker_base_dir / "model"))

    @property
    def has_cloud_model(self) -> bool:
        return any((self.aip_storage_uri, self.azureml_model_dir, self.azureml_entry_script, self.has_sagemaker_model))

    @property
    def listen_host(self) -> str:
        """Returns the address to bind. In our images and on a cloud, the platform decides who may reach the port."""
        on_cloud = self.on_vertex or self.sagemaker_bind_to_port or self.sagemaker_batch or self.azureml_model_dir
        return "0.0.0.0" if self.bentoml_containerized or on_cloud else "127.0.0.1"

    @property
    def listen_port(self) -> int:
        # SageMaker names no port and sets no variable of its own on an endpoint. Its notebooks are not our container.
        on_sagemaker = self.sagemaker_batch or self.sagemaker_region or os.path.isdir(self.sagemaker_base_dir / "model")
        default = 8080 if self.on_vertex or (self.bentoml_containerized and on_sagemaker) else 3000
        return self.port or self.aip_http_port or self.aip_port or self.sagemaker_bind_to_port or default

    @property
    def token(self) -> str | None:
        secret = self.hf_hub_token or self.hf_token
        return secret.get_secret_value() if secret else None

    @property
    def api_key(self) -> str | None:
        return self.tiffin_api_key.get_secret_value() if self.tiffin_api_key else None

    @property
    def secrets(self) -> list[str]:
        given = (self.hf_hub_token, self.hf_token, self.tiffin_api_key)
        return [each.get_secret_value() for each in given if each]

    @property
    def model_name(self) -> str:
        return self.hf_model_id or (self.hf_model_dir or DEFAULT_MODEL_DIR).name

    @property
    def cache_dir(self) -> Path:
        # The cache lies beside the Hub's, because that is the folder that people keep between containers.
        home = self.hf_home or Path(self.xdg_cache_home or os.path.expanduser("~/.cache"), "huggingface")
        return self.tiffin_cache_dir or home / "tiffin"

    @property
    def data_dir(self) -> Path:
        return self.tiffin_data_dir or Path(self.xdg_data_home or os.path.expanduser("~/.local/share"), "tiffin")


def read_settings(**chosen: Any) -> Settings:
    """Raises StartupError, in one line, for a wrong value or a misspelt name. `chosen` outranks the environment."""
    _refuse_misspelt_names()
    try:
        return _with_baked_model(Settings(**chosen))
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            name = str(first["loc"][0]).upper()
            value = "" if name.endswith(("_KEY", "_TOKEN")) else f"={quoted(first['input'])}"
            reason = f"{name}{value} is not valid: {reason}"
        raise StartupError(reason) from None


def _with_baked_model(settings: Settings) -> Settings:
    """Returns settings that serve the model baked into the bento, unless they name another model."""
    if settings.hf_model_dir or not (BAKED_MODEL_DIR / BAKED_SETTINGS).is_file():
        return settings
    baked = json.loads((BAKED_MODEL_DIR / BAKED_SETTINGS).read_text())
    named = settings.hf_model_id == baked["hf_model_id"] if settings.hf_model_id else not settings.has_cloud_model
    if not named or settings.hf_revision not in (None, baked["hf_revision"]):
        return settings
    # An operator's 0 is a choice too, and it outranks what was baked.
    chosen = settings.model_fields_set & {"hf_trust_remote_code", "ignore_custom_handler"}
    unset = {name: value for name, value in baked.items() if not getattr(settings, name) and name not in chosen}
    return settings.model_copy(update={**unset, "hf_model_dir": BAKED_MODEL_DIR})


def given_api_key() -> str:
    """Returns TIFFIN_API_KEY for a client, without reading the other variables, which are for a server."""
    key = os.environ.get("TIFFIN_API_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise StartupError("TIFFIN_API_KEY is not valid: use ASCII letters, digits and punctuation")
    return key


def users_path(path: Path | str) -> Path:
    """Returns the absolute path, resolved from the folder in which the server was started."""
    return Path(os.environ.get(START_DIR_VARIABLE, ""), Path(path).expanduser()).absolute()


def offline_settings(**chosen: Any) -> Settings:
    """Reads the settings without the server's own: elsewhere, a variable such as TIMEOUT is another program's."""
    unread = {name: field.default for group in SERVER_ONLY for name, field in group.model_fields.items()}
    return read_settings(**{**unread, "timeout": 0, "discard_left": True, **chosen})


def settings_or_defaults() -> Settings:
    """Reads the settings at import time, where a bad one must not break `bentoml build`. Serving checks them again."""
    try:
        return read_settings()
    except StartupError:
        return Settings.model_construct()


def _refuse_misspelt_names() -> None:
    # Only near misses are refused, because Kubernetes sets TIFFIN_PORT and the like for a service named tiffin.
    prefix = "TIFFIN_"
    known = [name.upper().removeprefix(prefix) for name in Settings.model_fields if name.startswith("tiffin_")]
    for name in os.environ:
        ending = name.removeprefix(prefix)
        if ending != name and ending not in known:
            for meant in difflib.get_close_matches(ending, known, n=1, cutoff=0.75):
                raise StartupError(f"{name} is not a setting; did you mean {prefix}{meant}?")
