"""Checks the heads that give sparse vectors, a vector for each token, and a language model's score for a pair."""

from typing import Any

import numpy as np
import sentence_transformers as st
import torch
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

from benchmarks.gpu.answers import report
from benchmarks.gpu.models import ModelFactory, Shape, texts
from benchmarks.in_process import InProcessModel
from tiffin.messages import Request

_TEMPLATE = "{% for message in messages %}{{ message.content }} aaab {% endfor %}"


def check_vectors(factory: ModelFactory, shape: Shape, settings: dict[str, Any]) -> bool:
    model, folder = factory.build(shape, torch.float32)
    inputs: list[Any] = list(texts(model, (3, 40) if factory.tiny else range(1, 400, 13)))
    ranks = shape.class_name.endswith("CausalLM")
    library: Any
    if ranks:
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
        modules = [Transformer(str(folder), transformer_task="text-generation"), LogitScore(5, 6)]
        library, inputs = st.CrossEncoder(modules=modules, device=factory.device), [[inputs[0], x] for x in inputs]
    else:
        kind = st.SparseEncoder if shape.class_name.endswith("MaskedLM") else st.MultiVectorEncoder
        library = kind(str(folder), device=factory.device)
    library.save(str(folder), create_model_card=False)
    engine = InProcessModel(str(folder), settings)
    # The first text goes alone, so that it goes through a CUDA graph.
    results = [engine.answer([Request(some, {})])[0] for some in (inputs[:1], inputs[1:])]
    rows = [each for result in results for each in result["scores" if ranks else "embeddings"]]
    ours = np.concatenate([_dense(each, model.config.vocab_size) for each in rows])

    def answers() -> Any:
        outputs = library.predict(inputs, convert_to_tensor=True) if ranks else library.encode(inputs)
        return np.concatenate([torch.as_tensor(each).to_dense().float().cpu().numpy().ravel() for each in outputs])

    exact = answers()
    library.to(getattr(torch, settings["tiffin_precision"]))
    return report(shape, settings, engine.info, ours, answers(), exact)


def _dense(answer: Any, width: int) -> Any:
    if not isinstance(answer, dict):
        return np.ravel(answer)
    return np.bincount(answer["indices"], answer["values"], width)
