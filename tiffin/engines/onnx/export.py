"""Writes a text encoder as ONNX."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from onnxscript.rewriter.ort_fusions import optimize_for_ort

from tiffin.engines import probes
from tiffin.engines.encoder import Encoder
from tiffin.engines.model import ModelSource
from tiffin.engines.onnx import session
from tiffin.engines.tokenization.tokens import TokenOptions
from tiffin.engines.torch.network import TorchEncoder

logger = logging.getLogger(__name__)


def write_graph(encoder: TorchEncoder, source: ModelSource, folder: Path, check: Callable[[Encoder], None]) -> str:
    """Writes the fused graph if it passes the check, and otherwise the plain one. Returns "fused" or "plain"."""

    def save_and_check(program: torch.onnx.ONNXProgram) -> None:
        program.save(folder / session.GRAPH, external_data=True)  # A single file cannot pass 2 GB.
        check(session.open_export(folder, source))

    try:
        program = _trace(encoder)
        optimize_for_ort(program.model)
        save_and_check(program)
    except (OSError, torch.onnx.OnnxExporterError):
        raise
    except Exception:
        logger.exception("The fused graph failed, so the plain one is tried")
        save_and_check(_trace(encoder))
        return "plain"
    return "fused"


def _trace(encoder: TorchEncoder) -> torch.onnx.ONNXProgram:
    # A dimension of 1 would be taken for a constant.
    texts = probes.TEXTS[1:2] if encoder.facts.batching == "none" else probes.TEXTS[:3]
    example = encoder.pad([encoder.encode(text, TokenOptions()).data for text in texts])
    axes = {1: "tokens"} if len(texts) == 1 else {0: "batch", 1: "tokens"}
    program = torch.onnx.export(
        encoder.network,
        tuple(torch.tensor(ids) for ids in example.values()),
        input_names=list(example),
        dynamic_shapes=[axes] * len(example),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program
