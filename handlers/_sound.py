"""Padding and batching for the models that take recordings."""

from typing import Any

import numpy as np

from tiffin.media.audio import Samples

_MIN_SAMPLES = 1600  # Fewer samples would not fill a model's first convolutions.


def long_enough(samples: Samples) -> Samples:
    return np.pad(samples, (0, _MIN_SAMPLES - len(samples))) if len(samples) < _MIN_SAMPLES else samples


def sound_batching(model: Any, per_frame: bool) -> Any:
    from tiffin.engines.pipelines.batching import Batching, Padding

    # Models like wav2vec2-base normalize over time with no mask, so padding would change their answers.
    if getattr(model.config, "feat_extract_norm", None) != "layer":
        return Batching(model)
    fillers = {"input_values": 0, "attention_mask": 0}
    return Batching(model, Padding(fillers, False, ("logits",) * per_frame, model._get_feat_extract_output_lengths))
