"""A way to run a language model, ready to serve, and what a handler must know of its model."""

from dataclasses import dataclass
from typing import Any

from tiffin.engines.generation.batcher import Batcher, PlacedImages

_DEFAULT_POSITIONS = 8192  # This applies to a model that states no limit.


@dataclass(frozen=True)
class LanguageFacts:
    vocabulary_size: int
    positions: int
    generation_config: dict[str, Any]
    task_defaults: dict[str, Any]
    placeholders: list[int]  # These tokens stand for images, video or sound.

    @classmethod
    def of(cls, model: Any) -> "LanguageFacts":
        config = model.config
        places = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        return cls(
            config.get_text_config(decoder=True).vocab_size,
            stated_positions(model),
            model.generation_config.to_dict(),
            (getattr(config, "task_specific_params", None) or {}).get("text-generation", {}),
            list(filter(None, places)),
        )


@dataclass
class GenerationPath:
    model: Any  # This is the library's model. A start that has skipped the check loads none.
    facts: LanguageFacts
    batcher: Batcher
    context: int
    cache_tokens: int
    name: str
    engine: str = "torch"
    reason: str | None = None  # This says why no faster path serves.
    batching: str = "any"
    tower_engine: str | None = None  # This is set if a tower's output goes to the paged decoder.

    def place_images(self, ids: list[int], media: dict[str, Any]) -> PlacedImages:
        if not self.tower_engine:
            return PlacedImages()

        from tiffin.engines.generation.images import place_images

        return place_images(self.model, ids, media)


def stated_positions(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "context_length"))
    return next((each for each in stated if isinstance(each, int) and each > 0), _DEFAULT_POSITIONS)
