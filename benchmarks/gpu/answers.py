"""Compares the engine's answers in half precision with those of transformers in float32."""

from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.gpu.models import BERT, QWEN, ModelFactory, Shape, texts
from benchmarks.in_process import InProcessModel
from benchmarks.tables import row
from tiffin.messages import Request, TokenIds
from tiffin.system.memory import release_device_memory

_SHALLOW = QWEN.but("Qwen3, 4 layers", num_hidden_layers=4)
_WINDOWED = _SHALLOW.but("Mistral, with a window", "MistralForCausalLM", sliding_window=200)
_UNDESCRIBED = _SHALLOW.but("Granite, with its own modules", "GraniteForCausalLM", attention_multiplier=0.1)
_TOP_K = 5
COLUMNS = ("Model", "Precision", "Engine", "Our error", "transformers' error", "Agrees", "Reason")


def check_answers(factory: ModelFactory, settings: dict[str, Any]) -> bool:
    row(*COLUMNS, header=True)
    verdicts = []
    for precision in ("float16", "bfloat16"):
        if precision == "bfloat16" and factory.device == "cpu":
            row("All", precision, "", "", "", "not run", "Triton's interpreter cannot compute in it")
            continue
        own = settings | {"tiffin_precision": precision, "tiffin_kv_cache_mb": 1 if factory.tiny else 512}
        verdicts += [check_decoder(factory, shape, own) for shape in (_SHALLOW, _WINDOWED, _UNDESCRIBED)]
        verdicts.append(check_encoder(factory, BERT, own))
    mapped = {"hf_device": "auto", "hf_device_map": "cpu" if factory.device == "cpu" else "auto"}
    verdicts.append(check_decoder(factory, _SHALLOW.but("Qwen3, with HF_DEVICE_MAP"), own | mapped))
    return all(verdicts)


def check_decoder(factory: ModelFactory, shape: Shape, settings: dict[str, Any]) -> bool:
    """Compares the logprobs of our own tokens, because rounding may flip a near tie and so change all later tokens."""
    dtype = getattr(torch, settings["tiffin_precision"])
    release_device_memory()
    model, folder = factory.build(shape, dtype)
    engine, count = InProcessModel(str(folder), settings), 3 if factory.tiny else 24
    greedy = {"max_new_tokens": count, "ignore_eos": True, "details": True}
    sampled = greedy | {"temperature": 0.8, "top_k": _TOP_K, "top_p": 0.95, "seed": 1}
    rng, lengths = np.random.default_rng(0), (3, 20) if factory.tiny else range(3, 700, 17)
    prompts = [TokenIds(rng.integers(4, model.config.vocab_size, length).tolist()) for length in lengths]
    requests = [Request(text, dict(sampled if at % 2 else greedy), detailed=True) for at, text in enumerate(prompts)]
    choices = [choice for (choice,) in engine.answer(requests)]
    chosen_well = all(token.rank <= (_TOP_K if at % 2 else 1) for at, x in enumerate(choices) for token in x.tokens)

    def logprobs() -> Any:
        whole = (torch.tensor([each.prompt_ids + each.ids], device=model.device) for each in choices)
        rows = [model(ids[:, :-1], logits_to_keep=count).logits[0].float().log_softmax(-1) for ids in whole]
        return np.array([own[range(count), x.ids].tolist() for own, x in zip(rows, choices, strict=True)])

    ours, halved = np.array([[token.logprob for token in each.tokens] for each in choices]), logprobs()
    model.float()
    return report(shape, settings, engine.info, ours, halved, logprobs(), chosen_well)


def check_encoder(factory: ModelFactory, shape: Shape, settings: dict[str, Any]) -> bool:
    release_device_memory()
    model, folder = factory.build(shape, torch.float32)
    library = sentence_model(folder, factory.device)
    inputs = list(texts(model, (3, 40) if factory.tiny else range(1, 510, 7)))
    engine = InProcessModel(str(folder), settings)
    # Some texts are sent in small requests, so that they go through the CUDA graphs.
    results = [
        engine.answer([Request(some, {})])[0]["embeddings"] for some in (inputs[:1], inputs[1:5], inputs[5:]) if some
    ]
    exact = library.encode(inputs)
    halved = library.to(getattr(torch, settings["tiffin_precision"])).encode(inputs, convert_to_tensor=True)
    return report(shape, settings, engine.info, np.concatenate(results), halved.float().cpu().numpy(), exact)


def sentence_model(folder: Any, device: str) -> Any:
    """Adds the pooling that suits the saved model."""
    library = SentenceTransformer(str(folder), device=device)
    library.save(str(folder), create_model_card=False)
    return library


def report(
    shape: Shape,
    settings: dict[str, Any],
    info: dict[str, Any],
    ours: Any,
    halved: Any,
    exact: Any,
    chosen_well: bool = True,
) -> bool:
    """Our answers agree if they are at most twice as far from float32 as the library's in the same precision."""
    own, theirs = (float(np.sqrt(np.mean(np.square(each - exact)))) for each in (ours, halved))
    wanted = "torch" if settings["hf_device_map"] or settings["hf_device"] == "mps" else "triton"
    agrees = chosen_well and own <= 2 * theirs + 1e-3 and info["engine"] == wanted
    cells = (info["engine"], f"{own:.1e}", f"{theirs:.1e}", "yes" if agrees else "NO")
    row(shape.name, settings["tiffin_precision"], *cells, info["engine_reason"] or "")
    return agrees
