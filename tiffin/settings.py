"""The one place that reads the environment."""

import difflib
import glob
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tiffin.errors import StartupError, quoted

DEFAULT_MODEL_DIR = Path("/opt/huggingface/model")
BAKED_MODEL_DIR = Path(__file__).parent.parent / "baked-model"  # in a bento
BAKED_SETTINGS = ".tiffin-settings.json"
RUN_DIR_VARIABLE = "TIFFIN_RUN_DIR"
START_DIR_VARIABLE = "TIFFIN_STARTED_IN"

_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_DEVICE_MAP_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

Aggregation = Literal["none", "simple", "first", "average", "max"]
Framework = Literal[
    "pytorch", "pt", "safetensors",
    # The toolkit's other values. We run PyTorch weights, so these select nothing.
    "tensorflow", "tf", "flax", "rust", "onnx", "coreml", "tflite", "savedmodel", "openvino", "ckpt",
]  # fmt: skip


_Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Weight = Annotated[float, Field(gt=0, le=1)]
_Port = Annotated[int, Field(ge=1, le=65535)]


class _ServerSettings(BaseSettings):
    """Those that offline work does not read."""

    model_config = SettingsConfigDict(frozen=True, env_ignore_empty=True, enable_decoding=False)

    latency_guard_enabled: bool = False
    latency_warmup_requests: int = Field(default=10, ge=0)
    latency_fast_alpha: _Weight = 0.3
    latency_slow_alpha: _Weight = 0.05
    latency_overload_factor: _Positive = 3.0
    latency_recovery_factor: _Positive = 1.5
    latency_freeze_seconds: _Seconds = 10
    unload_idle: bool = False
    idle_timeout: _Seconds = 15
    discard_left: bool = False
    graceful_timeout: _Seconds = 300
    timeout: _Seconds = 30
    enable_task_route: bool = False
    otel_exporter_otlp_endpoint: str | None = None
    otel_exporter_otlp_traces_endpoint: str | None = None
    otel_exporter_otlp_protocol: str = "http/protobuf"
    otel_traces_sampler_arg: str = ""  # its form depends on the sampler
    otel_sdk_disabled: str = ""

    # What the clouds set.
    aip_mode: str = ""
    aip_http_port: _Port | None = None
    aip_port: _Port | None = None
    aip_health_route: str | None = None
    aip_predict_route: str | None = None
    aip_storage_uri: str | None = None
    sagemaker_base_dir: Path = Path("/opt/ml")
    sagemaker_bind_to_port: _Port | None = None
    sagemaker_region: str = ""
    sagemaker_batch: bool = False
    sagemaker_batch_strategy: str | None = None
    sagemaker_max_payload_in_mb: int | None = Field(default=None, ge=0)
    sagemaker_max_concurrent_transforms: int | None = Field(default=None, ge=0)
    azureml_model_dir: Path | None = None
    azureml_entry_script: str | None = None
    aml_app_root: Path = Path("/var/azureml-app")
    bentoml_containerized: str = ""

    tiffin_models: str | None = None
    tiffin_memory_mb: _Positive | None = None
    tiffin_max_queue: int = Field(default=4096, ge=1)
    tiffin_max_queue_mb: _Positive = 1024
    tiffin_request_timeout: _Seconds = 0
    tiffin_merge_calls: bool = True
    tiffin_api_key: SecretStr | None = None
    tiffin_cors_origins: tuple[str, ...] = ()

    @field_validator("tiffin_api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is not None and not re.fullmatch(r"[!-~]+", key.get_secret_value()):
            raise ValueError("use ASCII letters, digits and punctuation")
        return key

    @field_validator("tiffin_cors_origins", mode="before")
    @classmethod
    def _origins(cls, value: Any) -> Any:
        origins = [each.rstrip("/") for each in _listed(value)]
        if not all(re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/*\s]+", each) for each in origins):
            raise ValueError("list origins such as https://app.example.com, or use *")
        return origins


class Settings(_ServerSettings):
    """Each field is read from the variable of the same name, in capitals."""

    hf_model_id: str | None = None
    hf_model_dir: Path | None = None
    hf_task: str | None = None
    hf_revision: str | None = Field(default=None, validation_alias=AliasChoices("hf_revision", "hf_model_revision"))
    hf_hub_token: SecretStr | None = None
    hf_token: SecretStr | None = Field(default=None, validation_alias=AliasChoices("hf_token", "hf_api_token"))
    hf_trust_remote_code: bool = False
    hf_framework: Framework = "pytorch"
    hf_device: str = "auto"
    hf_device_map: str | dict[str, int | str] | None = None
    hf_optimum_batch_size: int | None = Field(default=None, ge=1)
    hf_optimum_sequence_length: int | None = Field(default=None, ge=1)
    hf_default_pipeline_name: str = "handler.py"
    hf_module_name: str | None = None
    ignore_custom_handler: bool = False
    api_inference_compat: bool = False
    default_content_type: str = ""
    default_accept: str = ""
    default_top_k: int = Field(default=5, ge=1)
    default_aggregation_strategy: Aggregation = "simple"
    default_num_inference_steps: int | None = Field(default=None, ge=1)
    default_guidance_scale: float | None = Field(default=None, allow_inf_nan=False)
    hf_home: Path | None = None
    xdg_cache_home: Path | None = None
    xdg_data_home: Path | None = None
    workers: int = Field(default=1, ge=1)
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"
    port: _Port | None = None
    omp_num_threads: int | None = Field(default=None, ge=1)
    neuron_rt_visible_cores: str = Field(default="", pattern=r"^(\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*)?$")

    tiffin_engine: Literal["auto", "onnx", "torch"] = "auto"
    tiffin_precision: Literal["auto", "int8"] = "auto"
    tiffin_max_batch_size: int = Field(default=64, ge=1)
    tiffin_max_wait_ms: float = Field(default=0, ge=0, le=60_000)
    tiffin_kv_cache_mb: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    tiffin_prompts: Path | None = None
    tiffin_predict_route: str | None = None
    tiffin_cache_dir: Path | None = None
    tiffin_data_dir: Path | None = None
    tiffin_media_hosts: tuple[str, ...] = ()
    tiffin_log_format: Literal["text", "json"] = "text"
    tiffin_run_dir: Path | None = None  # set by the supervisor for its workers, not by users
    tiffin_started_in: Path | None = None  # set by `tiffin serve`, whose workers run in another folder

    @field_validator("*", mode="before")
    @classmethod
    def _strip(cls, value: Any) -> Any:
        # Env files saved on Windows leave a carriage return behind.
        return value.strip() if isinstance(value, str) else value

    @field_validator(
        "hf_framework",
        "default_aggregation_strategy",
        "tiffin_engine",
        "tiffin_precision",
        "tiffin_log_format",
        mode="before",
    )
    @classmethod
    def _lower(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("hf_task", mode="before")
    @classmethod
    def _task_name(cls, value: str | None) -> str | None:
        # The languages of translation_en_XX_to_de_DE keep their case.
        name, mark, languages = (value or "").strip().partition("_")
        return name.lower() + mark + languages or None

    @field_validator("tiffin_predict_route", "aip_health_route", "aip_predict_route")
    @classmethod
    def _route(cls, value: str | None) -> str | None:
        if value and not re.fullmatch(r"/[\w./:~@-]*", value):
            raise ValueError("use a path, such as /predictions/model")
        return value

    @field_validator("tiffin_media_hosts", mode="before")
    @classmethod
    def _hosts(cls, value: Any) -> Any:
        hosts = _listed(value)
        found = [re.fullmatch(r"(?:(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9a-f:]+\])(?::(\d{1,5}))?", x) for x in hosts]
        if not all(each and int(each[1] or 0) < 2**16 for each in found):
            raise ValueError("list hosts such as images.example.com, *.example.com or files:8080")
        return hosts

    @field_validator("log_level", mode="before")
    @classmethod
    def _level_name(cls, value: str) -> str:
        name = value.strip().upper()
        return {"WARN": "WARNING", "TRACE": "DEBUG"}.get(name, name)

    @field_validator(
        "hf_model_dir", "hf_home", "tiffin_cache_dir", "tiffin_data_dir", "tiffin_prompts", "azureml_model_dir"
    )
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and users_path(path)

    @field_validator("hf_device")
    @classmethod
    def _device_name(cls, value: str) -> str:
        name = {"-1": "cpu", "gpu": "cuda"}.get(value.lower(), value.lower())
        name = f"cuda:{name}" if name.isdigit() else name
        if name != "auto" and not _DEVICE.fullmatch(name):
            raise ValueError("use auto, cpu, cuda, cuda:N, mps, a GPU's number or -1")
        return name

    @field_validator("hf_device_map")
    @classmethod
    def _device_map(cls, value: Any) -> Any:
        if not isinstance(value, str) or value in _DEVICE_MAP_STRATEGIES or _DEVICE.fullmatch(value):
            return value
        if value.startswith("{"):
            return json.loads(value)
        raise ValueError(f"use {', '.join(_DEVICE_MAP_STRATEGIES)}, a device or a JSON object")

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
    def on_vertex(self) -> bool:
        return self.aip_mode.upper() == "PREDICTION"

    @property
    def has_sagemaker_model(self) -> bool:
        return bool(glob.glob("*", root_dir=self.sagemaker_base_dir / "model"))

    @property
    def has_cloud_model(self) -> bool:
        return any((self.aip_storage_uri, self.azureml_model_dir, self.azureml_entry_script, self.has_sagemaker_model))

    @property
    def listen_port(self) -> int:
        # SageMaker names no port and sets no variable of its own on an endpoint. Its notebooks are not our container.
        on_sagemaker = self.sagemaker_batch or self.sagemaker_region or os.path.isdir(self.sagemaker_base_dir / "model")
        usual = 8080 if self.on_vertex or (self.bentoml_containerized and on_sagemaker) else 3000
        return self.port or self.aip_http_port or self.aip_port or self.sagemaker_bind_to_port or usual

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
        # Beside the Hub's cache, because that is the folder that people keep between containers.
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
    """It serves unless another is named."""
    if settings.hf_model_dir or not (BAKED_MODEL_DIR / BAKED_SETTINGS).is_file():
        return settings
    baked = json.loads((BAKED_MODEL_DIR / BAKED_SETTINGS).read_text())
    named = settings.hf_model_id == baked["hf_model_id"] if settings.hf_model_id else not settings.has_cloud_model
    if not named or settings.hf_revision not in (None, baked["hf_revision"]):
        return settings
    unset = {name: value for name, value in baked.items() if not getattr(settings, name)}
    return settings.model_copy(update={**unset, "hf_model_dir": BAKED_MODEL_DIR})


def given_api_key() -> str:
    """For a client, to which a server's other variables mean nothing."""
    key = os.environ.get("TIFFIN_API_KEY", "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise StartupError("TIFFIN_API_KEY is not valid: use ASCII letters, digits and punctuation")
    return key


def users_path(path: Path | str) -> Path:
    """Absolute, as seen from where the server was started."""
    return Path(os.environ.get(START_DIR_VARIABLE, ""), Path(path).expanduser()).absolute()


def offline_settings(**chosen: Any) -> Settings:
    """Outside a server, a variable such as TIMEOUT belongs to someone else's program."""
    unread = {name: field.default for name, field in _ServerSettings.model_fields.items()}
    return read_settings(**{**unread, "timeout": 0, "discard_left": True, **chosen})


def settings_or_defaults() -> Settings:
    """For import time, where a bad variable must not break `bentoml build`. Serving checks them again."""
    try:
        return read_settings()
    except StartupError:
        return Settings.model_construct()


def _listed(value: Any) -> list[str]:
    return value.lower().replace(",", " ").split() if isinstance(value, str) else list(value)


def _refuse_misspelt_names() -> None:
    # Only near misses: Kubernetes sets TIFFIN_PORT and the like for a service named tiffin.
    prefix = "TIFFIN_"
    known = [name.upper().removeprefix(prefix) for name in Settings.model_fields if name.startswith("tiffin_")]
    for name in os.environ:
        ending = name.removeprefix(prefix)
        if ending != name and ending not in known:
            for meant in difflib.get_close_matches(ending, known, n=1, cutoff=0.75):
                raise StartupError(f"{name} is not a setting; did you mean {prefix}{meant}?")
