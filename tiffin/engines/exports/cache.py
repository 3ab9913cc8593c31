"""Exports a model once, and remembers the export or its failure."""

import functools
import hashlib
import json
import logging
import math
import pickle
import shutil
import signal
import subprocess
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from tiffin.engines.model import ModelSource, Recipe
from tiffin.errors import StartupError, one_line
from tiffin.hub.files import list_folder, model_files
from tiffin.system import child
from tiffin.system.folders import build_once, is_built
from tiffin.system.progress import logged_wait

logger = logging.getLogger(__name__)

ExportKind = Literal["tensors", "onnx"]  # A kind is also the name of its folder in the cache.
NAMES: dict[ExportKind, str] = {"tensors": "native", "onnx": "ONNX"}

EXPORT_TIMEOUT_SECONDS = 900
VERDICT = "verdict.json"
BAKED_CACHE = ".tiffin"  # This folder lies inside a model's folder, which may be read-only.
LIBRARIES = ("onnx", "onnxruntime", "onnxscript", "sentence-transformers", "tokenizers", "torch", "transformers")


class NoExport(Exception):
    """Says why an engine cannot serve this model."""


class NoExportOfAnyKind(NoExport):
    """An export failure that every other kind of export would have too."""


class _Interrupted(NoExport):
    """The exporter was killed, crashed, or ran out of time or memory."""


@contextmanager
def exported(source: ModelSource, recipe: Recipe, kind: ExportKind) -> Iterator[Path]:
    """Yields the folder of a checked export, which may be gone after the block."""
    key = Path(kind, cache_key(source, recipe, ("cuda", "generation", "neuron", "pipelines", "whisper")))
    baked = source.folder / BAKED_CACHE / key
    kept = source.settings.cache_dir / key
    # A damaged export is checked again under the lock, and reported once.
    report = functools.cache(lambda file: logger.warning("%s is damaged, so that export is not used", file))
    is_sound = functools.partial(_is_sound, report)
    folder = baked if is_built(baked) and is_sound(baked) else kept
    with ExitStack() as cleanup:
        try:
            if folder is kept:
                build_once(kept, lambda: _export_if_due(source, recipe, kind, kept), is_sound)
        except OSError as error:
            logger.warning("Cannot keep the export (%s); set TIFFIN_CACHE_DIR to start faster", error)
            try:
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tiffin-")))
                _export(source, recipe, kind, folder)
            except OSError as second:
                raise NoExport(f"there is nowhere to write an export: {second}") from None
        _require_success(folder)
        yield folder


def damaged(folder: Path, error: Exception) -> NoExport:
    return NoExport(f"the export is damaged ({one_line(error, 200)}); delete {folder}")


def _is_sound(report: Callable[[Path], None], folder: Path) -> bool:
    """Checks each file's checksum, because a tensor with wrong bytes would still load."""
    name = VERDICT
    with suppress(OSError, ValueError, KeyError):
        for name, checksum in json.loads((folder / VERDICT).read_text())["checksums"].items():
            if _checksum(folder / name) != checksum:
                break
        else:
            return True
    report(folder / name)
    return False


def _checksum(path: Path) -> int:
    """Returns a CRC-32, which finds accidents and takes less time than the cache key's hash of the same weights."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _require_success(folder: Path) -> None:
    verdict = json.loads((folder / VERDICT).read_text())
    if failure := verdict.get("failure"):
        error_class = NoExportOfAnyKind if verdict.get("scope") == "any kind" else NoExport
        raise error_class(f"{failure} (delete {folder} to try again)")


def release(library: str) -> str:
    """Returns a library's version without its build, because torch for a CPU exports what torch for CUDA does."""
    return version(library).partition("+")[0]


def cache_key(source: ModelSource, recipe: object, skipped: tuple[str, ...]) -> str:
    """Hashes the model's bytes, the libraries' versions, and the engines' own code outside the `skipped` folders."""
    engines = Path(__file__).parent.parent
    paths = (path.relative_to(engines) for path in engines.rglob("*.py"))
    code = sorted(path.as_posix() for path in paths if path.parts[0] not in skipped)
    # transformers prefers safetensors, whichever format was downloaded last.
    models = {folder: model_files(folder) for folder in (source.folder, source.weights)}
    options = (recipe, source.settings.hf_trust_remote_code, list(map(release, LIBRARIES)))
    return content_key(options, {engines: code, **models})


def content_key(options: object, files: dict[Path, list[str]]) -> str:
    """Hashes the options, and the name and content of each file that is listed under its folder."""
    key = hashlib.sha256(repr(options).encode())
    for root, names in files.items():
        for name in names:
            with (root / name).open("rb") as file:
                key.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return key.hexdigest()[:32]


def _export_if_due(source: ModelSource, recipe: Recipe, kind: ExportKind, folder: Path) -> None:
    attempts = folder.with_suffix(".interrupted")
    has_fallback = source.settings.tiffin_engine != kind
    if has_fallback:
        _require_due(attempts)
    try:
        _export(source, recipe, kind, folder)
    except _Interrupted as error:
        if has_fallback:
            with attempts.open("a") as file:
                print(error, file=file)
        raise
    attempts.unlink(missing_ok=True)


def _require_due(attempts: Path) -> None:
    """Raises if it is too soon to retry. After two interruptions the wait is a day, and each further one doubles it."""
    reasons = attempts.read_text(errors="replace").splitlines() if attempts.is_file() else []
    if len(reasons) >= 2:
        hours = 24 * 2 ** (len(reasons) - 2) - (time.time() - attempts.stat().st_mtime) / 3600
        if hours > 0:
            raise NoExport(
                f"{reasons[-1]}, and has not finished in {len(reasons)} tries; the next is in {math.ceil(hours)} h "
                f"(delete {attempts} to try sooner)"
            )


def _export(source: ModelSource, recipe: Recipe, kind: ExportKind, folder: Path) -> None:
    """Exports in a process of its own, which may crash or hang, and takes torch's memory with it when it ends."""
    logger.info("Making the %s export of %s; later starts will reuse it", NAMES[kind], source.settings.model_name)
    with logged_wait("Exporting and checking the model"):
        verdict = _run_exporter(source, recipe, kind, folder)
    # These failures say nothing about the model and may not happen again, so they are not cached.
    if "interruption" in verdict:
        raise _Interrupted(verdict["interruption"])
    if "load_error" in verdict:
        raise StartupError(verdict["load_error"])
    if "disk_error" in verdict:
        raise OSError(verdict["disk_error"])
    if "failure" in verdict:
        shutil.rmtree(folder)
        folder.mkdir()
    checksums = {name: _checksum(folder / name) for name in list_folder(folder) if name != VERDICT}
    (folder / VERDICT).write_text(json.dumps({**verdict, "checksums": checksums}))


def _run_exporter(source: ModelSource, recipe: Recipe, kind: ExportKind, folder: Path) -> dict[str, str]:
    output = None if source.settings.log_level == "DEBUG" else subprocess.DEVNULL
    with tempfile.TemporaryFile() as exchange:  # The file has no name, because the settings hold the token.
        pickle.dump((source, recipe, kind, folder), exchange)
        exchange.seek(0)
        command = child.command("tiffin.engines.exports.main", str(exchange.fileno()))
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, pass_fds=[exchange.fileno()]
        ) as process:
            try:
                code = process.wait(EXPORT_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                return {"interruption": f"the {NAMES[kind]} export took more than {EXPORT_TIMEOUT_SECONDS} s"}
    if code:
        fate = "was killed, probably for lack of memory" if code == -signal.SIGKILL else f"crashed with code {code}"
        return {"interruption": f"the {NAMES[kind]} export {fate}"}
    return json.loads((folder / VERDICT).read_text())
