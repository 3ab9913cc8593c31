"""Runs an export. This imports neither torch nor, for most tokenizers, transformers."""

from pathlib import Path

import onnxruntime

from tiffin.engines.encoder import Batch, Floats, PaddedEncoder
from tiffin.engines.exports.texts import read_text_side
from tiffin.engines.model import ModelSource

GRAPH = "model.onnx"


def open_graph(folder: Path, source: ModelSource) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = source.threads
    options.log_severity_level = 3
    # Threads spin between a pass's operators, but not after it, when the front needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Memory plans are kept for each input shape, and our shapes rarely repeat.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(folder / GRAPH, options, providers=["CPUExecutionProvider"])


def open_export(folder: Path, source: ModelSource) -> PaddedEncoder:
    facts, tokenizer = read_text_side(folder, source)
    session = open_graph(folder, source)
    names = [node.name for node in session.get_inputs()]

    def forward(batch: Batch) -> Floats:
        return session.run(None, {name: batch[name] for name in names})[0]

    return PaddedEncoder(facts, "onnx", tokenizer, forward)
