"""Checks the engines against transformers on a GPU, and times both: python -m benchmarks.gpu

It needs neither BentoML nor a network: its models have real shapes and random weights.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from benchmarks.in_process import Engine
from benchmarks.tables import row, spread
from tiffin.messages import Request, TokenIds

_WORDS = 8000
_ROUNDS = 3
_BERT = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
_DECODER = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_hidden_layers": 16}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}


class Trial:
    def __init__(self, folder: Path, device: str, tiny: bool) -> None:
        self._folder = folder
        self._device = device
        self._tiny = tiny
        self._dtype = torch.float32 if device == "cpu" else torch.float16
        self._tolerance = 1e-3 if device == "cpu" else 5e-2
        self._chance = np.random.default_rng(0)

    def classify(self, placement: dict[str, Any]) -> bool:
        model, tokenizer, engine = self._built("BertForSequenceClassification", _BERT, placement)
        texts = [tokenizer.decode(self._ids(8, 256)) for _ in range(16 if self._tiny else 1024)]

        def theirs() -> Any:
            batches = (tokenizer(each, padding=True, return_tensors="pt") for each in _cut(texts, 32))
            return torch.cat([model(**batch.to(self._device)).logits for batch in batches]).float().cpu().numpy()

        def ours() -> list[Any]:
            return engine.answer([Request(x, {"return_all_scores": True, "function_to_apply": "none"}) for x in texts])

        logits = np.array([[each["score"] for each in result[0]] for result in ours()])
        return self._report("BERT", engine, float(np.abs(logits - theirs()).max()), ours, theirs)

    def generate(self, class_name: str, placement: dict[str, Any]) -> bool:
        model, tokenizer, engine = self._built(class_name, _DECODER, placement)
        prompts, count = [self._ids(8, 128) for _ in range(4 if self._tiny else 64)], 8 if self._tiny else 64

        def theirs() -> None:
            for some in _cut(prompts, 16):
                batch = tokenizer.pad({"input_ids": some}, padding_side="left", return_tensors="pt").to(self._device)
                model.generate(**batch, do_sample=False, max_new_tokens=count, min_new_tokens=count).cpu()

        def ours() -> list[Any]:
            parameters = {"max_new_tokens": count, "ignore_eos": True}
            return engine.answer([Request(TokenIds(ids), dict(parameters), detailed=True) for ids in prompts])

        # Rounding may flip a near tie, and all that follows it. So each token is held against the library's best.
        gaps = []
        for prompt, (choice,) in zip(prompts, ours(), strict=True):
            ids = torch.tensor([prompt + choice.ids], device=self._device)
            logits = model(ids).logits[0, len(prompt) - 1 : -1].float()
            gaps.append(float((logits.max(-1).values - logits[range(count), choice.ids]).max()))
        return self._report(class_name.removesuffix("ForCausalLM"), engine, float(np.max(gaps)), ours, theirs)

    def _built(self, class_name: str, sizes: dict[str, int], placement: dict[str, Any]) -> tuple[Any, Any, Engine]:
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(_WORDS)}, "w1"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        names = ["input_ids", "attention_mask"]
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, pad_token="<pad>", model_input_names=names
        )
        model_class, folder = getattr(transformers, class_name), self._folder / class_name
        own = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "max_position_embeddings": 512}
        torch.manual_seed(0)
        config = model_class.config_class(**own, **(_TINY | {"initializer_range": 0.3} if self._tiny else sizes))
        model_class(config).to(self._dtype).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = model_class.from_pretrained(folder, dtype=self._dtype).to(self._device)
        return model, tokenizer, Engine(str(folder), placement | {"tiffin_engine": "torch"})

    def _ids(self, least: int, most: int) -> list[int]:
        return self._chance.integers(3, _WORDS, self._chance.integers(least, most)).tolist()

    def _report(
        self, name: str, engine: Engine, gap: float, ours: Callable[[], Any], theirs: Callable[[], Any]
    ) -> bool:
        times = [(_seconds(ours), _seconds(theirs)) for _ in range(_ROUNDS)]
        path, agrees = engine.info.get("generation_path", engine.info["engine"]), gap <= self._tolerance
        cells = (f"{gap:.1e}", "yes" if agrees else "NO", f"{statistics.median(own for own, _ in times):.2f}")
        row(name, path, engine.info["engine_reason"] or "", *cells, spread([other / own for own, other in times]))
        return agrees


def _cut(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main(given: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "mps", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="small models, whose times mean nothing")
    arguments = parser.parse_args(given)
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU; `--device cpu --tiny` tries the command itself")
    transformers.logging.disable_progress_bar()
    print(torch.cuda.get_device_name() if device == "cuda" else device, "with torch", torch.__version__)
    row("Model", "Path", "Reason", "Largest gap in logits", "Agrees", "Seconds", "Times transformers", header=True)
    whole, mapped = {"hf_device": device, "hf_device_map": None}, {"hf_device": "auto", "hf_device_map": "auto"}
    with tempfile.TemporaryDirectory(prefix="tiffin-") as folder, torch.no_grad():
        trial = Trial(Path(folder), device, arguments.tiny)
        verdicts = [
            trial.classify(whole),
            trial.generate("LlamaForCausalLM", whole),
            trial.generate("GPTNeoXForCausalLM", whole),
            trial.generate("LlamaForCausalLM", mapped | ({"hf_device_map": "cpu"} if device == "cpu" else {})),
        ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    raise SystemExit(main())
