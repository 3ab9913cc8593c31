"""The variables, in groups. Each field is read from the variable of the same name, in capitals.

The docstrings below are the reference in docs/settings.md, which `make docs` writes.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_DEVICE_MAP_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")

_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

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


class SettingsGroup(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, env_ignore_empty=True, enable_decoding=False)


class ModelSettings(SettingsGroup):
    """The model"""

    hf_model_id: str | None = None
    """A model on the Hub, or a folder"""
    hf_model_dir: Path | None = None
    """A folder that holds the model, or [is to hold it](#which-model)"""
    hf_task: str | None = None
    """One of the [tasks](tasks.md). Otherwise it is [inferred](#which-task)"""
    hf_revision: str | None = Field(default=None, validation_alias=AliasChoices("hf_revision", "hf_model_revision"))
    """A branch, tag or commit. Otherwise `main`"""
    hf_token: SecretStr | None = Field(default=None, validation_alias=AliasChoices("hf_token", "hf_api_token"))
    """For private and gated models"""
    hf_hub_token: SecretStr | None = None
    """The same, and it wins"""
    hf_framework: Annotated[Framework, _ANY_CASE] = "pytorch"
    """Which weights to download: `pytorch` prefers safetensors, `pt` prefers `.bin`, and `safetensors` takes nothing
    else. The toolkit's other values act as `pytorch`"""
    hf_trust_remote_code: bool = False
    """Lets the model's own modelling code run, and a [handler, hooks or requirements](custom-code.md#trust) from the
    Hub"""
    ignore_custom_handler: bool = False
    """Never imports the folder's [handler or hooks](custom-code.md), nor installs its `requirements.txt`"""
    hf_default_pipeline_name: str = "handler.py"
    """The file of a custom handler"""
    hf_module_name: str | None = None
    """The name that it is imported under. Otherwise the file's stem"""

    @field_validator("hf_task", mode="before")
    @classmethod
    def _task_name(cls, value: str | None) -> str | None:
        # The languages of translation_en_XX_to_de_DE keep their case.
        name, mark, languages = (value or "").strip().partition("_")
        return name.lower() + mark + languages or None


class SpeedSettings(SettingsGroup):
    """Speed and devices"""

    tiffin_max_batch_size: int | None = Field(default=None, ge=1)
    """The most items in a pass, also for one long list, or sequences that a language model decodes at once. Otherwise
    64, or 256 on an NVIDIA GPU. 1 turns [batching](batching.md) off"""
    tiffin_max_wait_ms: float = Field(default=0, ge=0, le=60_000)
    """How long a light request, or an idle language model, waits for a full batch. At most 60,000"""
    tiffin_precision: Annotated[Literal["auto", "int8", "float32", "float16", "bfloat16"], _ANY_CASE] = "auto"
    """On a CPU, `int8` is [faster, and moves the answers a little](#precision). On a GPU, `auto` is half precision
    [where that is safe](accelerators.md#precision), and `float32`, `float16` and `bfloat16` choose one"""
    tiffin_engine: Annotated[Literal["auto", "onnx", "torch", "triton"], _ANY_CASE] = "auto"
    """`auto` takes the fastest [engine](architecture.md#engines) that passes its check. The others choose one. With
    `onnx`, a failed export ends the start"""
    workers: int = Field(default=1, ge=1)
    """Copies of the model, which split the CPU's threads and batch separately"""
    tiffin_front_workers: int | None = Field(default=None, ge=1, le=256)
    """Processes that share the port and do the HTTP work. Otherwise 1, or beside an NVIDIA GPU one for every four
    cores, up to 4"""
    omp_num_threads: int | None = Field(default=None, ge=1)
    """Compute threads for each worker. Otherwise its share of the CPU quota"""
    tiffin_kv_cache_mb: _Positive | None = None
    """Each worker's [key-value cache](language-models.md#batching-and-memory). Otherwise its share of a quarter of the
    memory, up to 4 GiB, or [most of a GPU's free memory](accelerators.md#memory)"""
    hf_device: str = "auto"
    """`cpu` or `-1`, `cuda`, `cuda:N` or `N`, `mps`. With `auto` or `cuda`, workers take GPUs in turn"""
    hf_device_map: str | dict[str, int | str] | None = None
    """transformers' `device_map`, in place of `HF_DEVICE`: `auto`, `balanced`, `balanced_low_0`, `sequential`, a device
    or JSON"""
    hf_optimum_batch_size: int | None = Field(default=None, ge=1)
    """The rows to compile for on [Inferentia2](accelerators.md#inferentia2). Otherwise 1"""
    hf_optimum_sequence_length: int | None = Field(default=None, ge=1)
    """The length to compile for"""
    neuron_rt_visible_cores: str = Field(default="", pattern=r"^(\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*)?$")
    """The NeuronCores that the workers share, as in `0-3`. Otherwise all"""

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


class RequestSettings(SettingsGroup):
    """Requests and answers"""

    port: _Port | None = None
    """Otherwise [the cloud's](deploy.md#the-clouds), or 3000. `--port` outranks it"""
    tiffin_predict_route: str | None = None
    """One more path for `POST /`"""
    tiffin_prompts: Path | None = None
    """A file of [prompt templates](language-models.md#prompt-templates)"""
    tiffin_media_hosts: tuple[str, ...] = ()
    """Hosts from which [a URL in place of a file](operations.md#access) is fetched, as in
    `images.example.com,*.cdn.example,files:8080`. No port means 80 and 443"""
    default_content_type: str = ""
    """For a request with no `Content-Type`"""
    default_accept: str = ""
    """For a request whose `Accept` has no preference"""
    tiffin_auto_truncate: bool = False
    """[Cuts a text that is too long](api.md#long-input) where it would otherwise get a 400"""
    api_inference_compat: bool = False
    """Answers everyone in [InferenceClient's shapes](clients.md#inferenceclient)"""
    default_top_k: int = Field(default=5, ge=1)
    """A classifier's labels, in those shapes"""
    default_aggregation_strategy: Annotated[Aggregation, _ANY_CASE] = "simple"
    """For entities, in those shapes: `none`, `simple`, `first`, `average` or `max`"""
    default_num_inference_steps: int | None = Field(default=None, ge=1)
    """For diffusers, in place of the pipeline's own. A request wins"""
    default_guidance_scale: float | None = Field(default=None, allow_inf_nan=False)
    """The same"""

    @field_validator("tiffin_media_hosts", mode="before")
    @classmethod
    def _hosts(cls, value: Any) -> Any:
        hosts = _listed(value)
        found = [re.fullmatch(r"(?:(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9a-f:]+\])(?::(\d{1,5}))?", x) for x in hosts]
        if not all(each and int(each[1] or 0) < 2**16 for each in found):
            raise ValueError("list hosts such as images.example.com, *.example.com or files:8080")
        return hosts


class FileSettings(SettingsGroup):
    """Folders and logs"""

    hf_home: Path | None = None
    """Holds the Hub's cache. Otherwise `huggingface` in `XDG_CACHE_HOME`"""
    tiffin_cache_dir: Path | None = None
    """Holds exports, compiled code and a model's requirements. Otherwise `tiffin` in `HF_HOME`. If it cannot be
    written, each start makes them again"""
    tiffin_data_dir: Path | None = None
    """Holds [uploaded files and batches](offline.md#on-a-server), and is made at the first upload. Otherwise `tiffin`
    in `XDG_DATA_HOME`"""
    xdg_cache_home: Path | None = None
    """Otherwise `~/.cache`"""
    xdg_data_home: Path | None = None
    """Otherwise `~/.local/share`"""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"
    """`WARNING` drops the access log; `DEBUG` shows why a load or an export failed"""
    tiffin_log_format: Annotated[Literal["text", "json"], _ANY_CASE] = "text"
    """Or [`json`](operations.md#logs-and-traces)"""

    @field_validator("log_level", mode="before")
    @classmethod
    def _level_name(cls, value: str) -> str:
        name = value.strip().upper()
        return {"WARN": "WARNING", "TRACE": "DEBUG"}.get(name, name)


class AccessSettings(SettingsGroup):
    """Access"""

    tiffin_api_key: SecretStr | None = None
    """[Required of callers](operations.md#access)"""
    tiffin_cors_origins: tuple[str, ...] = ()
    """The origins whose pages may read answers, with commas between, or `*`"""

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


class OverloadSettings(SettingsGroup):
    """Overload"""

    tiffin_max_queue: int = Field(default=4096, ge=1)
    """Requests that are waiting or running. The next gets 503 and `Retry-After`, before its body is read"""
    tiffin_max_queue_mb: _Positive = 1024
    """Their bodies, counted as they arrive. Bodies over 64 KiB may fill nine tenths, so small ones always fit. Each
    front worker holds as much again of [answers that nobody reads](operations.md#connections)"""
    tiffin_request_timeout: _Seconds = 0
    """A request's deadline, from its first byte, with any load of the model; 0 is none. Then it gets 504, or its stream
    an error"""
    discard_left: bool = False
    """Drops a waiting request to custom code when its caller leaves. Built-in tasks always do. It is logged as 204"""
    tiffin_merge_calls: bool = True
    """`0` sends each request to the model service in [a call of its own](deploy.md#separate-servers-and-bentocloud)"""
    latency_guard_enabled: bool = False
    """Refuses new work [while a model is much slower than it was](operations.md#overload)"""
    latency_warmup_requests: int = Field(default=10, ge=0)
    """Samples before the guard's first judgement"""
    latency_fast_alpha: _Weight = 0.3
    """A new sample's weight in its fast moving average"""
    latency_slow_alpha: _Weight = 0.05
    """And in the slow one, which pauses while it is frozen"""
    latency_overload_factor: _Positive = 3.0
    """It freezes when the fast average is this many times the slow one"""
    latency_freeze_seconds: _Seconds = 10
    """For this long. Then requests pass, and a ratio that is still too high starts the time again"""
    latency_recovery_factor: _Positive = 1.5
    """It thaws below this ratio"""


class LifetimeSettings(SettingsGroup):
    """Loading, faults and stopping"""

    tiffin_models: str | None = None
    """[More models](operations.md#idle-unload-and-several-models): ids with commas between, or a YAML or JSON file"""
    tiffin_memory_mb: _Positive | None = None
    """What all loaded models may take. Otherwise 80% of the memory, or of each GPU's"""
    enable_task_route: bool = False
    """Adds `POST /pipeline/{task}`"""
    unload_idle: bool = False
    """Loads a model at its first request, and frees it when it is idle"""
    idle_timeout: _Seconds = 15
    """The time without work that makes it idle"""
    timeout: _Seconds = 30
    """A process that shows [no sign of life](operations.md#faults) for this long is killed; 0 is off"""
    graceful_timeout: _Seconds = 300
    """After SIGTERM, accepted requests have this long to finish"""


class TraceSettings(SettingsGroup):
    """Traces"""

    otel_exporter_otlp_endpoint: str | None = None
    """A collector, which gets [a trace for each request](operations.md#logs-and-traces)"""
    otel_exporter_otlp_traces_endpoint: str | None = None
    """Its whole URL for traces, which wins"""
    otel_exporter_otlp_protocol: str = "http/protobuf"
    """Or `grpc`, which needs `opentelemetry-exporter-otlp-proto-grpc`"""
    otel_traces_sampler_arg: str = ""  # its form depends on the sampler
    """The share that is traced of the requests with no `traceparent`. Otherwise all"""
    otel_sdk_disabled: str = ""
    """`true` sends none"""


class CloudSettings(SettingsGroup):
    """Set by the clouds"""

    aip_mode: str = ""
    """`PREDICTION` adds [Vertex AI's](deploy.md#vertex-ai) two routes, which must both be set"""
    aip_health_route: str | None = None
    """Its path for health"""
    aip_predict_route: str | None = None
    """Its path for predictions"""
    aip_http_port: _Port | None = None
    """Its port. Otherwise 8080"""
    aip_port: _Port | None = None
    """The same, if that is not set"""
    aip_storage_uri: str | None = None
    """`gs://bucket/folder`, copied to `TIFFIN_CACHE_DIR` whenever its files have changed. It needs the extra
    `google`"""
    sagemaker_base_dir: Path = Path("/opt/ml")
    """[SageMaker's](deploy.md#sagemaker) model is in `model` there"""
    sagemaker_program: str | None = None
    """The file of its [hooks](custom-code.md#hooks), in `code` there. Otherwise `inference.py`"""
    sagemaker_bind_to_port: _Port | None = None
    """Its port"""
    sagemaker_region: str = ""
    """In a container, a sign to listen on 8080"""
    sagemaker_batch: bool = False
    """Each line of a body is a record"""
    sagemaker_batch_strategy: str | None = None
    """The job's own, for `/execution-parameters`"""
    sagemaker_max_payload_in_mb: int | None = Field(default=None, ge=0)
    """The same"""
    sagemaker_max_concurrent_transforms: int | None = Field(default=None, ge=0)
    """The same"""
    azureml_model_dir: Path | None = None
    """[Azure ML's](deploy.md#azure-ml) model"""
    azureml_entry_script: str | None = None
    """A scoring script, which serves in its place"""
    aml_app_root: Path = Path("/var/azureml-app")
    """The script's folder"""
    bentoml_containerized: str = ""
    """Set in BentoML's images"""


SERVER_ONLY: tuple[type[SettingsGroup], ...] = (
    AccessSettings,
    OverloadSettings,
    LifetimeSettings,
    TraceSettings,
    CloudSettings,
)  # offline work does not read them


def _listed(value: Any) -> list[str]:
    return value.lower().replace(",", " ").split() if isinstance(value, str) else list(value)
