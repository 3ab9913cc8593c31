"""The three ways in which a model learns where a token stands: rotation, a table, and a bias by distance."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiffin.engines.architectures.spec import Config, DistanceBias, Embeddings, Rotary, Unsupported

Integers = NDArray[np.integer[Any]]


def rotary(config: Config, features: int) -> Rotary:
    """Reads the rotary settings as transformers 4 or 5 saves them. `features` counts a head's rotated features."""
    given = {"rope_theta": config.get("rope_theta", 10000.0)}
    given |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind, base = given.get("rope_type") or given.get("type") or "default", given["rope_theta"]
    # The models were trained with these rounded to float32, which shows at far positions.
    exponents = np.arange(0, features, 2, dtype=np.float32) / np.float32(features)
    frequencies, amplitude = 1 / (base ** exponents.astype(np.float64)).astype(np.float32), 1.0
    trained = given.get("original_max_position_embeddings") or config.get("max_position_embeddings", 0)
    if kind == "linear":
        frequencies = frequencies / given["factor"]
    elif kind == "llama3":
        turns, low, high = trained * frequencies / (2 * math.pi), given["low_freq_factor"], given["high_freq_factor"]
        frequencies = _stretched(frequencies, given["factor"], (high - turns) / (high - low))
    elif kind == "yarn":
        factor = given.get("factor") or config["max_position_embeddings"] / trained
        frequencies = _stretched(frequencies, factor, _yarn_shares(given, features, trained))
        amplitude = given.get("attention_factor") or _yarn_amplitude(given, factor)
    elif kind != "default":
        raise Unsupported(f"there is no description of {kind} rotary positions")
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), amplitude)


def rotary_by_layer(config: Config, features: int, older: dict[str, Config]) -> dict[str, Rotary]:
    """Reads the settings of each type of layer. `older` has them as a config.json of transformers 4 states them."""
    stated = config.get("rope_parameters") or {}
    return {
        kind: rotary({**config, **own, "rope_parameters": stated.get(kind)}, features) for kind, own in older.items()
    }


def _stretched(frequencies: Any, factor: float, shares: Any) -> Any:
    """Moves each frequency its share of the way to being `factor` times slower."""
    shares = np.clip(shares, 0, 1)
    return frequencies * (1 - shares) + frequencies / factor * shares


def _yarn_shares(given: Config, features: int, trained: int) -> Any:
    """Returns how far YaRN stretches each pair: fully if it turns under once in the trained length, not if often."""
    turns = np.array([given.get("beta_fast") or 32, given.get("beta_slow") or 1])
    first, last = features / 2 * np.log(trained / (2 * math.pi * turns)) / math.log(given["rope_theta"])
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, features - 1)
    return (np.arange(features // 2) - first) / (last - first or 1e-3)


def _yarn_amplitude(given: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if given.get("mscale") and given.get("mscale_all_dim"):
        return (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
    return 1 + growth


def angles(rotary: Rotary, positions: Integers) -> NDArray[np.float32]:
    """Returns a row for each position, with its cosines and then its sines."""
    turned = positions[:, None].astype(np.float32) * np.array(rotary.frequencies, np.float32)
    return np.concatenate([np.cos(turned), np.sin(turned)], axis=1) * np.float32(rotary.amplitude)


def table_rows(embeddings: Embeddings, ids: Integers, positions: Integers, lengths: Integers) -> Integers:
    """Finds each token's row in the learned table, for sequences of these lengths that lie end to end."""
    if embeddings.padding_id is None:
        return positions + embeddings.first_position
    pads = ids == embeddings.padding_id
    before = pads.cumsum() - pads
    skipped = before - before[lengths.cumsum() - lengths].repeat(lengths)
    return np.where(pads, embeddings.padding_id, positions - skipped + embeddings.padding_id + 1)


def distance_buckets(bias: DistanceBias, reach: int) -> Integers:
    """Finds the bucket of each key from `reach` tokens before a query to as many after it."""
    ahead = np.arange(-reach, reach + 1)
    count = bias.buckets // 2 if bias.both_ways else bias.buckets
    distances, exact = np.abs(ahead) if bias.both_ways else np.maximum(-ahead, 0), count // 2
    # Each step is rounded to float32, as in training, because some distances lie on the edge of a bucket.
    ratios = np.maximum(distances, 1).astype(np.float32) / np.float32(exact)
    shares = np.log(ratios.astype(np.float64)).astype(np.float32) / np.float32(math.log(bias.farthest / exact))
    far = np.minimum(exact + (shares * np.float32(count - exact)).astype(np.int64), count - 1)
    return np.where(distances < exact, distances, far) + (ahead > 0) * bias.both_ways * count
