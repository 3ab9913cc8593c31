"""The exporting process: loads a model with its library, writes it for an engine, and checks the answers."""

import json
import logging
import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tiffin.engines import probes
from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.cpu.export import write_network
from tiffin.engines.cpu.support import prepare_kernels
from tiffin.engines.encoder import Encoder, run_apart, run_together
from tiffin.engines.exports.cache import NAMES, VERDICT, ExportKind, NoExport, NoExportOfAnyKind
from tiffin.engines.exports.texts import write_text_side
from tiffin.engines.model import IMAGE_CLASSIFIER, ModelSource, Recipe
from tiffin.engines.token_weights import TokenWeights
from tiffin.engines.tokenization.tokens import Text
from tiffin.engines.torch.load import open_torch
from tiffin.engines.torch.network import TorchEncoder
from tiffin.engines.torch.pretrained import load_pipeline
from tiffin.errors import load_failure, one_line
from tiffin.system.memory import is_out_of_memory

if TYPE_CHECKING:
    from tiffin.engines.torch.sentence_library import LibraryEncoder

logger = logging.getLogger(__name__)

# ONNX Runtime's attention takes memory by the square of the length, which torch's does not: with 16 heads, a
# layer's scores take 256 MiB at this length and 4 GiB at 8,192. So does the eager attention that checks the export.
_MAX_ONNX_TOKENS = 2048


def main(descriptor: str) -> None:
    with os.fdopen(int(descriptor), "rb") as job:
        source, recipe, kind, folder = pickle.load(job)
    (folder / VERDICT).write_text(json.dumps(_verdict(source, recipe, kind, folder)))


def _verdict(source: ModelSource, recipe: Recipe, kind: ExportKind, folder: Path) -> dict[str, str]:
    try:
        if recipe.class_name == IMAGE_CLASSIFIER:
            from tiffin.engines.onnx.export_images import write_checked

            write = partial(write_checked, load_pipeline(source, "image-classification"))
        else:
            # Eager attention exports as plain matrix products, which the fusions recognise.
            encoder = open_torch(source, recipe, "eager" if kind == "onnx" else None)
            write = partial(_write_encoder, encoder, recipe, kind)
    except Exception as error:
        logger.exception("The load failed")
        return {"load_error": load_failure(source.settings.model_name, error)}
    try:
        return {"graph": write(source, folder)}
    except NoExportOfAnyKind as error:
        return {"failure": str(error), "scope": "any kind"}
    except (NoExport, Unsupported) as error:
        return {"failure": str(error)}
    except OSError as error:
        return {"disk_error": str(error)}
    except Exception as error:
        logger.exception("The export failed")
        if is_out_of_memory(error.__cause__ or error):
            return {"interruption": f"the {NAMES[kind]} export ran out of memory"}
        return {"failure": f"the {NAMES[kind]} export failed with {one_line(error.__cause__ or error, 200)}"}


def _write_encoder(encoder: Encoder, recipe: Recipe, kind: ExportKind, source: ModelSource, folder: Path) -> str:
    if isinstance(encoder, TokenWeights):
        encoder.write(folder)
        return "token weights"
    if not isinstance(encoder, TorchEncoder):
        raise NoExportOfAnyKind(cast("LibraryEncoder", encoder).reason)
    if kind == "onnx" and encoder.facts.max_tokens > _MAX_ONNX_TOKENS:
        raise NoExport(f"the model takes inputs of more than {_MAX_ONNX_TOKENS} tokens")
    write_text_side(encoder, encoder.library_tokenizer, folder)
    if kind == "onnx":
        from tiffin.engines.onnx.export import write_graph

        return write_graph(encoder, source, folder, _checker(encoder, kind))
    write_network(encoder.network.model, recipe, folder)
    check = _checker(encoder, kind)
    encoder.network.to("meta")  # The library's weights go first, so that the model is never held twice.
    prepare_kernels(source)

    from tiffin.engines.cpu.text_model import open_native

    exact = replace(source, settings=source.settings.model_copy(update={"tiffin_precision": "auto"}))
    check(open_native(folder, exact))
    return "native"


def _checker(reference: TorchEncoder, kind: ExportKind) -> Callable[[Encoder], None]:
    longest = _MAX_ONNX_TOKENS if kind == "onnx" else probes.MAX_TOKENS
    texts: list[Text] = [*probes.TEXTS, *(probes.PAIRS if reference.tokenizer.layout.takes_pairs else ())]
    texts += [texts[0], probes.longest_text(min(reference.facts.max_tokens, longest))]
    wanted = run_apart(reference, texts)
    queries = texts[1:3] if reference.tokenizer.layout.masks_queries else []
    wanted_queries = run_apart(reference, queries, probes.QUERY)

    def check(export: Encoder) -> None:
        # The longest text runs alone only: a batch of that length could take all the memory.
        got = run_apart(export, texts) + run_together(export, texts[:-1]) + run_together(export, queries, probes.QUERY)
        if not probes.agree(got, wanted + wanted[:-1] + wanted_queries):
            raise NoExport(f"the {NAMES[kind]} export's answers differ from torch's")

    return check
