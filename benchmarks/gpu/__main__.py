"""Checks the answers on a GPU, and times the server against its targets. It needs no network."""

import argparse
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.gpu.speed import SpeedTrial

_PARTS = ("answers", "families", "qwen", "bert", "llama")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "mps", "cpu"], help="cpu uses Triton's interpreter"
    )
    parser.add_argument("--tiny", action="store_true", help="small models, whose times mean nothing")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    arguments, started = parser.parse_args(), time.monotonic()
    device, engine = arguments.device, "triton" if arguments.device == "cpu" else "auto"
    # The libraries read these when they are imported.
    os.environ.update(HF_HUB_OFFLINE="1", TRITON_INTERPRET=str(int(device == "cpu")))

    import torch
    import transformers

    from benchmarks.gpu.answers import check_answers
    from benchmarks.gpu.families import check_families
    from benchmarks.gpu.models import LLAMA, QWEN, ModelFactory

    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU; `--device cpu --tiny` rehearses the command")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(
        f"{name}, {os.cpu_count()} CPUs, torch {torch.__version__}, transformers {version('transformers')}", flush=True
    )

    failed = []
    with tempfile.TemporaryDirectory(prefix="tiffin-") as folder, torch.no_grad():
        factory = ModelFactory(Path(folder), device, arguments.tiny)

        @cache
        def trial() -> "SpeedTrial":
            from benchmarks.gpu.speed import SpeedTrial  # The answers' check needs no server packages.

            return SpeedTrial(factory, {"HF_DEVICE": device, "TIFFIN_ENGINE": engine})

        settings = {"hf_device": device, "hf_device_map": None, "tiffin_engine": engine}
        parts: dict[str, Callable[[], bool | None]] = {
            "answers": lambda: check_answers(factory, settings),
            "families": lambda: check_families(factory, settings),
            "qwen": lambda: trial().decoder(QWEN),
            "bert": lambda: trial().encoder(),
            "llama": lambda: trial().decoder(LLAMA),
        }
        for part in ["answers"] if device == "mps" else arguments.only:
            try:
                failed += [part] * (parts[part]() is False)
            except Exception:  # The other parts can still be measured.
                traceback.print_exc()
                failed.append(part)
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'Done'}, after {time.monotonic() - started:.0f} s")
    return int(bool(failed))


if __name__ == "__main__":
    raise SystemExit(main())
