"""The variables, in groups. Each field is read from the variable of the same name, in capitals.

`make docs` generates the tables of docs/settings.md from the docstrings below.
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
    """A model's id on the Hub, a folder, or [a GGUF file](language-models.md#gguf)"""
    hf_model_dir: Path | None = None
    """A folder that holds the model, or [to download it into](#which-model)"""
    hf_task: str | None = None
    """One of the [tasks](tasks.md). If unset, it is [inferred](#which-task)"""
    hf_revision: str | None = Field(default=None, validation_alias=AliasChoices("hf_revision", "hf_model_revision"))
    """The model's branch, tag or commit. If unset, `main`"""
    hf_token: SecretStr | None = Field(default=None, validation_alias=AliasChoices("hf_token", "hf_api_token"))
    """A Hub token, for private and gated models"""
    hf_hub_token: SecretStr | None = None
    """A Hub token that overrides `HF_TOKEN`"""
    hf_framework: Annotated[Framework, _ANY_CASE] = "pytorch"
    """Which weights to download. `pytorch` prefers safetensors, `pt` prefers `.bin`, and `safetensors` takes only
    safetensors. The Inference Toolkit's other values act as `pytorch`"""
    hf_trust_remote_code: bool = False
    """Allows the model's own modelling code, and a [handler, hooks or requirements](custom-code.md#trust) from the
    Hub"""
    ignore_custom_handler: bool = False
    """Ignores the model's [handler, hooks](custom-code.md) and `requirements.txt`"""
    hf_default_pipeline_name: str = "handler.py"
    """The file name of a custom handler"""
    hf_module_name: str | None = None
    """The module name under which a custom handler is imported. If unset, the file's stem"""

    @field_validator("hf_task", mode="before")
    @classmethod
    def _task_name(cls, value: str | None) -> str | None:
        # The languages of translation_en_XX_to_de_DE keep their case.
        name, mark, languages = (value or "").strip().partition("_")
        return name.lower() + mark + languages or None


class SpeedSettings(SettingsGroup):
    """Speed and devices"""

    tiffin_max_batch_size: int | None = Field(default=None, ge=1)
    """The most items in one forward pass, even if they come from one request. For a language model, the most sequences
    that decode at once. 1 turns [batching](batching.md) off. If unset, 64, or 256 on an NVIDIA GPU"""
    tiffin_max_wait_ms: float = Field(default=0, ge=0, le=60_000)
    """How many milliseconds a light request, or an idle language model, waits for its batch to fill. At most 60,000"""
    tiffin_speculate: bool = True
    """0 turns off a language model's [speculative decoding](language-models.md#speculative-decoding)"""
    tiffin_precision: Annotated[Literal["auto", "int8", "int4", "float32", "float16", "bfloat16"], _ANY_CASE] = "auto"
    """On a CPU, `int8` and `int4` are [faster, and change the answers](#precision). On a GPU, set `float32`, `float16`
    or `bfloat16`, or `auto` uses half precision [where that is safe](accelerators.md#precision)"""
    tiffin_engine: Annotated[Literal["auto", "onnx", "torch", "triton"], _ANY_CASE] = "auto"
    """The [engine](architecture.md#engines): `auto`, `onnx`, `torch` or `triton`. `auto` takes the fastest one that
    passes its check. With `onnx`, the start fails if the model cannot be exported"""
    workers: int = Field(default=1, ge=1)
    """The number of model workers. Each has its own copy of the model, its own batches and an equal share of the CPU's
    threads"""
    tiffin_front_workers: int | None = Field(default=None, ge=1, le=256)
    """The number of [front processes](operations.md#front-workers). If unset, 1. With an NVIDIA GPU, it is then one for
    every four cores, up to 4"""
    omp_num_threads: int | None = Field(default=None, ge=1)
    """Compute threads for each model worker. If unset, the workers divide the CPU quota"""
    tiffin_kv_cache_mb: _Positive | None = None
    """The size of each model worker's [KV cache](language-models.md#batching-and-memory). If unset, the workers divide
    a quarter of the memory, up to 4 GiB each, or [most of a GPU's free memory](accelerators.md#memory)"""
    hf_device: str = "auto"
    """`cpu` (or `-1`), `cuda`, `cuda:N` (or `N`), or `mps`. With `auto` or `cuda`, model workers are assigned to the
    GPUs in turn"""
    hf_device_map: str | dict[str, int | str] | None = None
    """transformers' `device_map`: `auto`, `balanced`, `balanced_low_0`, `sequential`, a device or a JSON object. It
    cannot be set with `HF_DEVICE`"""
    hf_optimum_batch_size: int | None = Field(default=None, ge=1)
    """The batch size to compile for on [Inferentia2](accelerators.md#inferentia2). If unset, 1"""
    hf_optimum_sequence_length: int | None = Field(default=None, ge=1)
    """The sequence length to compile for on Inferentia2, in tokens"""
    neuron_rt_visible_cores: str = Field(default="", pattern=r"^(\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*)?$")
    """The NeuronCores that the model workers divide, such as `0-3`. If unset, all"""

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
    """The port to listen on. `--port` overrides it. If unset, [the cloud's port](deploy.md#the-clouds), or 3000"""
    tiffin_predict_route: str | None = None
    """An extra path that acts as `POST /`"""
    tiffin_prompts: Path | None = None
    """A file of [prompt templates](language-models.md#prompt-templates), reloaded when it changes"""
    tiffin_media_hosts: tuple[str, ...] = ()
    """The hosts from which [URLs in requests](operations.md#urls-in-requests) may be fetched, such as
    `images.example.com,*.cdn.example,files:8080`. A host without a port allows ports 80 and 443"""
    default_content_type: str = ""
    """The `Content-Type` to assume for a request that has none"""
    default_accept: str = ""
    """The response type for a request whose `Accept` has no preference"""
    tiffin_auto_truncate: bool = False
    """[Truncates a text that is too long](api.md#long-input), instead of answering 400"""
    api_inference_compat: bool = False
    """Answers every client in [the format that InferenceClient expects](clients.md#inferenceclient)"""
    default_top_k: int = Field(default=5, ge=1)
    """How many labels a classifier returns in InferenceClient's format"""
    default_aggregation_strategy: Annotated[Aggregation, _ANY_CASE] = "simple"
    """How tokens are grouped into entities in InferenceClient's format: `none`, `simple`, `first`, `average` or
    `max`"""
    default_num_inference_steps: int | None = Field(default=None, ge=1)
    """The steps of a diffusers pipeline, for a request that sets none. If unset, the pipeline's own"""
    default_guidance_scale: float | None = Field(default=None, allow_inf_nan=False)
    """The guidance scale of a diffusers pipeline, for a request that sets none. If unset, the pipeline's own"""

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
    """The folder of the Hub cache. If unset, `huggingface` in `XDG_CACHE_HOME`"""
    tiffin_cache_dir: Path | None = None
    """The folder for exported models, compiled kernels and installed requirements. If it cannot be written, each start
    builds them again. If unset, `tiffin` in `HF_HOME`"""
    tiffin_data_dir: Path | None = None
    """The folder for [uploaded files and batch jobs](offline.md#on-a-server), which is created at the first upload. If
    unset, `tiffin` in `XDG_DATA_HOME`"""
    xdg_cache_home: Path | None = None
    """The base folder for caches. If unset, `~/.cache`"""
    xdg_data_home: Path | None = None
    """The base folder for data. If unset, `~/.local/share`"""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = "INFO"
    """The lowest level that is logged. `WARNING` drops the access log, and `DEBUG` shows why a load or an export
    failed"""
    tiffin_log_format: Annotated[Literal["text", "json"], _ANY_CASE] = "text"
    """`text` or [`json`](operations.md#logs-and-traces)"""

    @field_validator("log_level", mode="before")
    @classmethod
    def _level_name(cls, value: str) -> str:
        name = value.strip().upper()
        return {"WARN": "WARNING", "TRACE": "DEBUG"}.get(name, name)


class AccessSettings(SettingsGroup):
    """Access"""

    tiffin_api_key: SecretStr | None = None
    """The [key that callers must send](operations.md#access)"""
    tiffin_cors_origins: tuple[str, ...] = ()
    """The origins whose web pages may read responses, separated by commas. `*` allows all"""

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
    """The most requests that may be waiting or running. The next gets 503 with `Retry-After`, before its body is
    read"""
    tiffin_max_queue_mb: _Positive = 1024
    """The total size of those requests' bodies, counted as they arrive. Bodies over 64 KiB may fill only 90% of it,
    which keeps room for small ones. It also limits each front's [unread responses](operations.md#connections)"""
    tiffin_request_timeout: _Seconds = 0
    """The time limit of a request, counted from its first byte and including any load of the model. A late request gets
    504, and a late stream ends with an error. 0 means no limit"""
    discard_left: bool = False
    """Drops a waiting request to custom code if its caller disconnects, and logs it as 204. Built-in tasks always do
    this"""
    latency_guard_enabled: bool = False
    """Turns on [the latency guard](operations.md#the-latency-guard), which refuses requests while a model is much
    slower than usual"""
    latency_warmup_requests: int = Field(default=10, ge=0)
    """How many requests the guard measures before it may freeze"""
    latency_fast_alpha: _Weight = 0.3
    """The weight of a new measurement in the guard's fast moving average"""
    latency_slow_alpha: _Weight = 0.05
    """The weight of a new measurement in the guard's slow moving average, which is not updated during a freeze"""
    latency_overload_factor: _Positive = 3.0
    """The guard freezes when the fast average exceeds this multiple of the slow one"""
    latency_freeze_seconds: _Seconds = 10
    """How long a freeze refuses requests. The guard then accepts them again, and freezes anew if the model is still too
    slow"""
    latency_recovery_factor: _Positive = 1.5
    """The model has recovered when the fast average falls below this multiple of the slow one"""


class LifetimeSettings(SettingsGroup):
    """Loading, faults and stopping"""

    tiffin_models: str | None = None
    """[More models to serve](operations.md#idle-unload-and-several-models): ids separated by commas, or a YAML or JSON
    file, which is reloaded when it changes"""
    tiffin_memory_mb: _Positive | None = None
    """The [memory budget](operations.md#the-memory-budget) of all loaded models. If unset, 80% of the memory, or of
    each GPU's"""
    enable_task_route: bool = False
    """Adds [`POST /pipeline/{task}`](operations.md#other-tasks-of-the-same-model)"""
    unload_idle: bool = False
    """Loads a model at its first request, and unloads it when it is idle"""
    idle_timeout: _Seconds = 15
    """How long a model must be without work before `UNLOAD_IDLE` unloads it"""
    timeout: _Seconds = 30
    """A process that [hangs](operations.md#faults) for this long is killed. 0 turns that off"""
    graceful_timeout: _Seconds = 300
    """How long accepted requests have to finish after SIGTERM"""


class TraceSettings(SettingsGroup):
    """Traces"""

    otel_exporter_otlp_endpoint: str | None = None
    """The OpenTelemetry collector that gets [a trace for each request](operations.md#logs-and-traces)"""
    otel_exporter_otlp_traces_endpoint: str | None = None
    """The collector's full URL for traces. It overrides `OTEL_EXPORTER_OTLP_ENDPOINT`"""
    otel_exporter_otlp_protocol: str = "http/protobuf"
    """`http/protobuf` or `grpc`. `grpc` needs the package `opentelemetry-exporter-otlp-proto-grpc`"""
    otel_exporter_otlp_traces_protocol: str | None = None
    """The protocol for traces. It overrides `OTEL_EXPORTER_OTLP_PROTOCOL`"""
    otel_traces_sampler: str | None = None
    """`always_on`, `always_off` or `traceidratio`. With the prefix `parentbased_`, a caller's `traceparent` decides
    where there is one. If unset, `parentbased_traceidratio`"""
    otel_traces_sampler_arg: str = ""  # Its form depends on the sampler.
    """The fraction of requests that a `traceidratio` sampler traces. If unset, all"""
    otel_traces_exporter: str = "otlp"
    """`none` turns traces off"""
    otel_sdk_disabled: str = ""
    """`true` turns traces off"""


class CloudSettings(SettingsGroup):
    """Set by the clouds"""

    aip_mode: str = ""
    """`PREDICTION` turns on [Vertex AI's](deploy.md#vertex-ai) routes. The next two variables must then be set"""
    aip_health_route: str | None = None
    """Vertex AI's path for health"""
    aip_predict_route: str | None = None
    """Vertex AI's path for predictions"""
    aip_http_port: _Port | None = None
    """Vertex AI's port. If unset, `AIP_PORT` or 8080"""
    aip_port: _Port | None = None
    """Vertex AI's port, if `AIP_HTTP_PORT` is unset"""
    aip_storage_uri: str | None = None
    """The model's `gs://bucket/folder`. It is copied to `TIFFIN_CACHE_DIR`, and copied again if its files have changed.
    This needs the extra `google`"""
    sagemaker_base_dir: Path = Path("/opt/ml")
    """The folder whose subfolder `model` holds [SageMaker's](deploy.md#sagemaker) model"""
    sagemaker_program: str | None = None
    """The file of [hooks](custom-code.md#hooks), in the model's subfolder `code`. If unset, `inference.py`"""
    sagemaker_bind_to_port: _Port | None = None
    """SageMaker's port"""
    sagemaker_region: str = ""
    """If this is set in a container, the default port is 8080"""
    sagemaker_batch: bool = False
    """Marks a batch transform, in which each line of a body is a record"""
    sagemaker_batch_strategy: str | None = None
    """The transform job's `BatchStrategy`, which `/execution-parameters` returns"""
    sagemaker_max_payload_in_mb: int | None = Field(default=None, ge=0)
    """The transform job's `MaxPayloadInMB`, which `/execution-parameters` returns"""
    sagemaker_max_concurrent_transforms: int | None = Field(default=None, ge=0)
    """The transform job's `MaxConcurrentTransforms`, which `/execution-parameters` returns"""
    azureml_model_dir: Path | None = None
    """The folder of [Azure ML's](deploy.md#azure-ml) model"""
    azureml_entry_script: str | None = None
    """An Azure ML scoring script, which is served in place of the model"""
    aml_app_root: Path = Path("/var/azureml-app")
    """The folder of the scoring script"""
    bentoml_containerized: str = ""
    """BentoML sets this in its images. It makes the server listen on all interfaces"""


SERVER_ONLY: tuple[type[SettingsGroup], ...] = (
    AccessSettings,
    OverloadSettings,
    LifetimeSettings,
    TraceSettings,
    CloudSettings,
)  # Offline work does not read these.


def _listed(value: Any) -> list[str]:
    return value.lower().replace(",", " ").split() if isinstance(value, str) else list(value)
