"""Records of what to load, and of what is known about a model once it is loaded."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tiffin.config.settings import Settings
from tiffin.engines.tokenization.tokens import Role, TokenizerPath

IMAGE_CLASSIFIER = "AutoModelForImageClassification"
PROMPT_ROLES: dict[str, Role] = {"query": "query", "document": "document", "passage": "document", "corpus": "document"}


class StaticShape(NamedTuple):
    rows: int
    length: int  # This counts tokens or samples, and is 0 for images.


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    device: str
    threads: int
    settings: Settings
    task: str = ""
    base: Path | None = None  # If the folder holds a PEFT adapter, this is the model that it adapts.
    static_shape: StaticShape | None = None  # This is set only if the model runs on Inferentia.

    @property
    def weights(self) -> Path:
        return self.base or self.folder

    @property
    def bits(self) -> int:
        """Returns the bits to quantize the weights to, or 0. It applies only if the native engine runs the model."""
        return {"int8": 8, "int4": 4}.get(self.settings.tiffin_precision, 0)

    @property
    def may_halve(self) -> bool:
        """Says whether float32 weights may become float16, if the start's check finds that safe."""
        return self.device.startswith("cuda") and self.settings.tiffin_precision in ("auto", "int8", "int4")

    @property
    def max_batch_size(self) -> int:
        return self.settings.max_batch_size(self.device)

    def folder_with(self, *names: str) -> Path:
        """Returns the folder that has these files, since an adapter may bring its own tokenizer or configuration."""
        return self.folder if any((self.folder / name).is_file() for name in names) else self.weights


@dataclass(frozen=True)
class Recipe:
    """The reference library's class that reads the folder."""

    library: Literal["transformers", "sentence_transformers"]
    class_name: str
    role: str | None = None  # A Router model keeps only the modules of this role.


@dataclass(frozen=True)
class Facts:
    """What handlers need to know of a model. An export stores it, so serving needs neither torch nor transformers."""

    max_tokens: int
    # Batching keeps the answers the same for inputs of any length, of equal lengths only, or for none.
    batching: Literal["any", "equal", "none"] = "any"
    per_token: bool = False  # If set, the output has a row for each token.
    labels: list[str] = field(default_factory=list)
    problem_type: str | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    dimensions: int | None = None
    truncate_dim: int | None = None
    max_active_dims: int | None = None
    similarity: str | None = None
    # A Router model maps each role that it has a route for to the first role with that route. "" is no role.
    routes: dict[str, str] = field(default_factory=dict)
    tokenizer_class: TokenizerPath | None = None

    def prompt_of(self, role: str | None) -> str:
        """Returns the prompt that `encode_query`, `encode_document` or, for no role, `encode` would use."""
        names = (name for name, own in PROMPT_ROLES.items() if own == role and name in self.prompts)
        return next(map(self.prompts.__getitem__, names), self.default_prompt)

    def batching_key(self, size: int) -> Hashable:
        return {"any": None, "equal": size, "none": object()}[self.batching]


def from_pretrained_options(source: ModelSource) -> dict[str, Any]:
    settings = source.settings
    return {
        "trust_remote_code": settings.hf_trust_remote_code,
        "token": settings.token,
        # Remote code may live in another repository.
        "local_files_only": not settings.hf_trust_remote_code,
    }


def weight_options(source: ModelSource, attention: str | None) -> dict[str, Any]:
    settings = source.settings
    options: dict[str, Any] = {"dtype": "float32" if source.device == "cpu" else "auto"}
    if "float" in settings.tiffin_precision and (source.device != "cpu" or settings.tiffin_engine == "triton"):
        options["dtype"] = settings.tiffin_precision
    if settings.hf_device_map:
        options["device_map"] = settings.hf_device_map
    if attention:
        options["attn_implementation"] = attention
    if settings.hf_framework == "safetensors":
        options["use_safetensors"] = True
    return options
