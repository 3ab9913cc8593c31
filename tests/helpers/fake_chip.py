"""Stands in for AWS's compiler and runtime, so that the real optimum-neuron exports and runs models on a CPU."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch

PACKAGES = {"torch_neuronx": "2.8.0", "neuronx_cc": "2.21.0", "neuronx_distributed": "0.15.0"}
traced_shapes = []


class _Anything(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {}) if name[0].isupper() and not name.isupper() else MagicMock()


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        ours = name.partition(".")[0] in (*PACKAGES, "neuronxcc", "libneuronxla", "torch_xla")
        return ModuleSpec(name, self, is_package=True) if ours else None

    def create_module(self, spec):
        return _Anything(spec.name)

    def exec_module(self, module):
        module.__version__, module.trace = PACKAGES["neuronx_cc"], _trace


def install(folder):
    for name, version in PACKAGES.items():
        (folder / f"{name}-{version}.dist-info").mkdir()
        (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    sys.path.append(str(folder))
    sys.meta_path.append(_Finder())


class _OneShape(torch.nn.Module):
    def __init__(self, model, examples):
        super().__init__()
        self.model = model
        self.examples = examples

    def forward(self, *inputs):
        # A trace keeps the example's sizes, so any other shape fails in it.
        return self.model(
            *(each.view(list(example.shape)) for each, example in zip(inputs, self.examples, strict=True))
        )


def _trace(model, examples, **_):
    traced_shapes.append(tuple(examples[0].shape))
    return torch.jit.trace(_OneShape(model, examples), examples, strict=False, check_trace=False)


class SlottedModel:
    """Runs a real causal model by the calling rules of a compiled one. Each row keeps its tokens as its cache."""

    def __init__(self, model, rows, length):
        self.model = model
        self.neuron_config = SimpleNamespace(batch_size=rows, sequence_length=length, max_context_length=length)
        self.caches = torch.zeros(rows, length, dtype=torch.long)

    def forward(self, input_ids, position_ids, seq_ids, sampling_params):
        assert sampling_params.shape == (len(seq_ids), 3)
        if input_ids.shape[1] > 1:
            assert len(seq_ids) == 1 and position_ids[0, 0] == 0
        else:
            assert seq_ids.tolist() == list(range(len(self.caches)))
        logits = []
        for ids, positions, row in zip(input_ids, position_ids, seq_ids, strict=True):
            self.caches[row, positions] = ids
            logits.append(self.model(self.caches[row, None, : positions[-1] + 1]).logits[:, -1:])
        return torch.nn.functional.pad(torch.cat(logits), (0, 3), value=1e9)  # A vocabulary is padded to split evenly.
