"""The exporting process: writes an encoder as ONNX, and checks the result against torch."""

import json
import logging
import os
import pickle
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from onnxscript.rewriter.ort_fusions import optimize_for_ort

from tiffin.engines import probes
from tiffin.engines.encoder import Encoder, Floats, run_apart, run_together
from tiffin.engines.layouts import rust_copy
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.onnx import export_images, session
from tiffin.engines.onnx.cache import VERDICT, NoExport
from tiffin.engines.tokens import Text, TokenOptions
from tiffin.engines.torch.load import open_torch
from tiffin.engines.torch.network import TorchEncoder
from tiffin.engines.torch.pretrained import load_pipeline
from tiffin.errors import load_failure, one_line

logger = logging.getLogger(__name__)

# ONNX Runtime's attention takes memory by the square of the length, which torch's does not.
_MAX_TOKENS = 8192


def main(descriptor: str) -> None:
    with os.fdopen(int(descriptor), "rb") as job:
        source, recipe, folder = pickle.load(job)
    (folder / VERDICT).write_text(json.dumps(_verdict(source, recipe, folder)))


def _verdict(source: ModelSource, recipe: Recipe, folder: Path) -> dict[str, str]:
    try:
        if recipe.class_name == session.IMAGE_CLASSIFIER:
            write = partial(export_images.write_checked, load_pipeline(source, "image-classification"))
        else:
            # Eager attention exports as plain matrix products, which the fusions recognise.
            write = partial(_write_checked, open_torch(source, recipe, attention="eager"))
    except Exception as error:
        logger.exception("The load failed")
        return {"load_error": load_failure(source.settings.model_name, error)}
    try:
        return {"graph": write(source, folder)}
    except NoExport as error:
        return {"failure": str(error)}
    except OSError as error:
        return {"disk_error": str(error)}
    except Exception as error:
        logger.exception("The export failed")
        return {"failure": f"the ONNX export failed with {one_line(error.__cause__ or error, 200)}"}


def _write_checked(encoder: Encoder, source: ModelSource, folder: Path) -> str:
    """Keeps the fused graph if it is right, else the plain one, and says which."""
    if not isinstance(encoder, TorchEncoder):
        raise NoExport("only sentence-transformers itself can run this model's modules")
    if encoder.facts.max_tokens > _MAX_TOKENS:
        raise NoExport(f"the model takes inputs of more than {_MAX_TOKENS} tokens")
    stored = {"facts": asdict(encoder.facts), "layout": asdict(encoder.tokenizer.layout)}
    (folder / session.FACTS).write_text(json.dumps(stored))
    if backend := rust_copy(encoder.library_tokenizer):
        backend.save(str(folder / session.RUST_TOKENIZER))
    else:
        encoder.library_tokenizer.save_pretrained(folder / session.LIBRARY_TOKENIZER)

    texts: list[Text] = [*probes.TEXTS, *probes.PAIRS]
    texts += [texts[0], probes.longest_text(encoder.facts.max_tokens)]
    wanted = run_apart(encoder, texts)

    try:
        program = _trace(encoder)
        optimize_for_ort(program.model)
        _save_and_check(program, source, folder, texts, wanted)
    except (OSError, torch.onnx.OnnxExporterError):
        raise
    except Exception:
        logger.exception("The fused graph is no good")
        _save_and_check(_trace(encoder), source, folder, texts, wanted)
        return "plain"
    return "fused"


def _trace(encoder: TorchEncoder) -> torch.onnx.ONNXProgram:
    # A dimension of 1 would be taken for a constant.
    texts = probes.TEXTS[1:2] if encoder.facts.sharing == "none" else probes.TEXTS[:3]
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


def _save_and_check(
    program: torch.onnx.ONNXProgram,
    source: ModelSource,
    folder: Path,
    texts: list[Text],
    wanted: list[Floats],
) -> None:
    program.save(folder / session.GRAPH, external_data=True)  # a single file cannot pass 2 GB
    export = session.open_export(folder, source)
    # The longest text runs alone only: a batch of that length could take all the memory.
    if not probes.agree(run_apart(export, texts), wanted) or not probes.agree(
        run_together(export, texts[:-1]), wanted[:-1]
    ):
        raise NoExport("the ONNX export's answers differ from torch's")
