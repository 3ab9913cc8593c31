"""What a language model's path leaves behind when it gives way."""

import weakref

from tests.language import tiny_language_model
from tests.support import Loaded
from tiffin.engines.generation import paths
from tiffin.engines.torch.paged import TorchDecoder


def test_a_failed_paths_cache_is_freed_before_the_next_is_sized(tmp_path, monkeypatch):
    forward, cache_blocks = TorchDecoder.forward, paths.cache_blocks
    caches, held = [], []

    def wrong_forward(network, packed):
        logits = forward(network, packed)
        caches.extend(map(weakref.ref, network._caches.values()))
        return -logits

    def watched_cache_blocks(*given):
        held.append(sum(cache() is not None for cache in caches))
        return cache_blocks(*given)

    monkeypatch.setattr(TorchDecoder, "forward", wrong_forward)
    monkeypatch.setattr(paths, "cache_blocks", watched_cache_blocks)
    info = Loaded(tiny_language_model(tmp_path, "LlamaForCausalLM"), tiffin_engine="torch").info
    assert info["generation_path"] == "general"
    assert caches and held == [0, 0]
