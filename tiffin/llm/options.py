"""The options of vLLM's constructor that are checked, and not simply passed on as settings."""

from typing import Any

from tiffin.config.settings import Settings

# These options tune vLLM's own machinery, and change no answer.
_UNUSED_OPTIONS = frozenset({
    "block_size", "compilation_config", "disable_custom_all_reduce", "disable_log_stats", "enable_chunked_prefill",
    "enable_prefix_caching", "enforce_eager", "gpu_memory_utilization", "max_num_batched_tokens", "swap_space",
})  # fmt: skip
_ONLY_VALUES = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "quantization": None, "tokenizer_mode": "auto"}
_TASKS = {
    "generate": "text-generation",
    "embed": "sentence-embeddings",
    "pooling": "pooling",
    "embed_sparse": "sparse-embeddings",
    "token_embed": "multi-vector-embeddings",
    "score": "sentence-ranking",
}
_DTYPES = ("auto", "bfloat16", "float16", "half", "float32", "float")
_PRECISIONS = {"half": "float16", "float": "float32"}


def check_options(options: dict[str, Any], dtype: Any) -> None:
    for name, value in options.items():
        if name not in _UNUSED_OPTIONS and name not in _ONLY_VALUES:
            raise TypeError(f"Tiffin's LLM has no option {name!r}")
        if _ONLY_VALUES.get(name, value) != value:
            raise ValueError(f"Tiffin supports only {name}={_ONLY_VALUES[name]!r}")
    if str(dtype).removeprefix("torch.") not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}")


def with_dtype(settings: Settings, dtype: Any) -> Settings:
    """Applies `dtype` on a GPU only. vLLM programs routinely name a half precision, but a CPU computes in float32."""
    name = str(dtype).removeprefix("torch.")
    if name == "auto" or not settings.likely_device.startswith("cuda"):
        return settings
    return settings.model_copy(update={"tiffin_precision": _PRECISIONS.get(name, name)})


def task_named(kind: str) -> str | None:
    """Returns our name for vLLM's task or runner, or None if the task is to be inferred."""
    if kind != "auto" and kind not in _TASKS:
        raise ValueError(f"task and runner must be auto, or one of {', '.join(_TASKS)}")
    return _TASKS.get(kind)
