"""The descriptions of model families agree with transformers' own modules."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.t5.modeling_t5 import T5Attention

from benchmarks.servers import ROOT
from tests.helpers.families import FAMILIES, LLAMA_3, NATIVE
from tiffin.engines.architectures.families import describe_decoder, families
from tiffin.engines.architectures.positions import distance_buckets, rotary
from tiffin.engines.architectures.spec import DistanceBias, Unsupported

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.5},
        LLAMA_3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5},
        YARN,
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"attention_factor": 1.3},
    ],
)
def test_rotary_frequencies_as_saved_and_as_loaded(scaling):
    saved = {"rope_theta": 5e5, "rope_scaling": scaling, "max_position_embeddings": 131072}
    config = transformers.LlamaConfig(**{**saved, "rope_scaling": scaling and dict(scaling)})
    wanted = LlamaRotaryEmbedding(config)
    for got in (rotary(saved, 128), rotary(config.to_dict(), 128)):
        np.testing.assert_allclose(got.frequencies, wanted.inv_freq, rtol=1e-6)
        assert got.amplitude == pytest.approx(wanted.attention_scaling)


@pytest.mark.parametrize("both_ways", [False, True])
def test_the_buckets_of_distances(both_ways):
    for buckets in (8, 16, 32, 64, 128):
        for farthest in (100, 128, 256, 512, 1024):
            wanted = T5Attention._relative_position_bucket(torch.arange(-1100, 1101), both_ways, buckets, farthest)
            assert distance_buckets(DistanceBias("", buckets, farthest, both_ways), 1100).tolist() == wanted.tolist()


def test_what_a_description_lacks_is_refused():
    config = transformers.LlamaConfig().to_dict() | {"rope_parameters": {"rope_type": "proportional"}}
    with pytest.raises(Unsupported, match="proportional rotary"):
        describe_decoder(config)


def test_every_family_has_a_test_against_its_library():
    assert families("decoder").keys() == NATIVE.keys()
    assert families("encoder").keys() == {getattr(transformers, f"{name}Config").model_type for name in FAMILIES}


def test_descriptions_need_no_torch():
    program = "import sys; from tiffin.engines.architectures.families import *; families('decoder')"
    assert (
        subprocess.check_output([sys.executable, "-c", f"{program}; print('torch' in sys.modules)"], cwd=ROOT)
        == b"False\n"
    )
