"""Makes an encoder-decoder model fast on a CPU: with the native engine or else, for its linear layers, with oneDNN."""

import functools
import platform
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tiffin.engines.architectures.families import describe_seq2seq
from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.choice import reason_against_native
from tiffin.engines.cpu.support import prepare_kernels
from tiffin.engines.exports.checks import CheckCache
from tiffin.engines.fallback import fallback_reason
from tiffin.engines.model import ModelSource
from tiffin.engines.tensors import ModelTensors

if TYPE_CHECKING:
    from tiffin.engines.pipelines.native_seq2seq import NativeSeq2Seq


class Tuned(NamedTuple):
    native: "NativeSeq2Seq | None" = None
    reason: str | None = None  # This says why the native engine does not serve.

    def describe(self) -> dict[str, Any]:
        return {"engine": "numba" if self.native else "torch", "engine_reason": self.reason}


def tune(model: Any, source: ModelSource | None, checks: CheckCache | None = None) -> Tuned:
    """Speeds the model up in place. Its linear layers can still be called, but their weights can no longer be read."""
    try:
        if not source:
            raise Unsupported("the native engine does not run this task")
        if reason := reason_against_native(source):
            raise Unsupported(reason)
        specs = describe_seq2seq(model.config.to_dict())
        prepare_kernels(source)

        from tiffin.engines.cpu.seq2seq import Seq2SeqNetwork
        from tiffin.engines.pipelines.native_seq2seq import NativeSeq2Seq

        tensors = ModelTensors(model)
        if checks:
            checks.locate(list(specs), tensors)
        network = Seq2SeqNetwork(specs, tensors, source.threads, source.bits)
        return Tuned(NativeSeq2Seq(model, network, source.threads, source.bits))
    except Exception as error:
        reason = fallback_reason(error, "the native engine failed its check", 200)
    if not hasattr(model, "hf_device_map"):
        _pack_linears(model)
    return Tuned(reason=reason)


def _pack_linears(model: Any) -> None:
    """Lays the linear layers out for oneDNN, which is twice as fast on the few rows of a decode step."""
    if not _works():
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.device.type == "cpu" and layer.weight.dtype == torch.float32:
            layer.forward = _packed(layer)  # type: ignore[method-assign]
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0))


def _packed(layer: torch.nn.Linear) -> Any:
    weights = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
    bias = None if layer.bias is None else layer.bias.detach()
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, weights, bias, "none", [], "")


@functools.cache
def _works() -> bool:
    """Says whether oneDNN's operators can serve. They are private to torch, and we have measured them only on x86."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    layer, rows = torch.nn.Linear(24, 40), torch.rand(2, 3, 24)
    try:
        return torch.allclose(_packed(layer)(rows), layer(rows), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False
