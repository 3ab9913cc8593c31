"""Runs an export. This imports neither torch nor, for most tokenizers, transformers."""

import json
from pathlib import Path

import onnxruntime
from tokenizers import Tokenizer as RustTokenizer

from tiffin.engines.encoder import Batch, Floats, TokenEncoder
from tiffin.engines.model import Facts, ModelSource, from_pretrained_options
from tiffin.engines.tokens import Layout, Split, Tokenizer, library_split, rust_split

GRAPH = "model.onnx"
FACTS = "facts.json"
RUST_TOKENIZER = "tokenizer.json"
LIBRARY_TOKENIZER = "tokenizer"
IMAGE_CLASSIFIER = "AutoModelForImageClassification"


def open_graph(folder: Path, source: ModelSource) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = source.threads
    options.log_severity_level = 3
    # Threads spin between a pass's operators, but not after it, when the front needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Plans are kept for each input shape, and ours rarely repeat.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(folder / GRAPH, options, providers=["CPUExecutionProvider"])


def open_export(folder: Path, source: ModelSource) -> TokenEncoder:
    stored = json.loads((folder / FACTS).read_text())
    facts, layout = Facts(**stored["facts"]), Layout(**stored["layout"])
    session = open_graph(folder, source)
    names = [node.name for node in session.get_inputs()]

    def forward(batch: Batch) -> Floats:
        return session.run(None, {name: batch[name] for name in names})[0]

    return TokenEncoder(facts, "onnx", Tokenizer(_split(folder, source), layout, facts.max_tokens), forward)


def _split(folder: Path, source: ModelSource) -> Split:
    if not (folder / LIBRARY_TOKENIZER).is_dir():
        return rust_split(RustTokenizer.from_file(str(folder / RUST_TOKENIZER)))

    from transformers import AutoTokenizer

    return library_split(AutoTokenizer.from_pretrained(folder / LIBRARY_TOKENIZER, **from_pretrained_options(source)))
