"""Asks the Hub what a model needs, downloads that, and says in one line why it could not."""

import errno
import glob
import logging
import tempfile
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RevisionNotFoundError

from tiffin.config.settings import Settings
from tiffin.errors import StartupError, one_line, quoted
from tiffin.hub.custom import candidates, find_custom_code
from tiffin.hub.files import has_weights, needed_files, with_shards
from tiffin.hub.gguf import pick_gguf, shards_of, split_quantization
from tiffin.hub.manifest import Manifest
from tiffin.hub.progress import logged_progress
from tiffin.hub.trust import Untrusted

logger = logging.getLogger(__name__)

_HUB_TIMEOUT_SECONDS = 10


def wanted_revision(settings: Settings) -> str:
    return settings.hf_revision or "main"


def ask_hub(settings: Settings, model_id: str) -> Manifest:
    revision = wanted_revision(settings)
    try:
        hub = HfApi(token=settings.token)
        info = hub.model_info(model_id, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_SECONDS)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        if code := _custom_code(settings, model_id, str(info.sha), sizes):
            if not settings.hf_trust_remote_code:
                raise Untrusted(model_id, code)
            return Manifest(model_id, revision, str(info.sha), sizes, {})  # Custom code may read any of the files.
        if gguf := pick_gguf(sizes, split_quantization(settings.hf_model_id or "")[1], model_id):
            files = {name: sizes.pop(name, 0) for name in shards_of(gguf)}
            return Manifest(model_id, revision, str(info.sha), files, sizes)
        with tempfile.TemporaryDirectory(prefix="tiffin-") as scratch:
            find = partial(one_file, settings, model_id, str(info.sha), scratch)
            needed = with_shards(needed_files(sizes, settings.hf_framework), sizes, find)
    except StartupError:
        raise
    except Exception as error:  # The Hub's HTTP client, and so its errors, change between versions.
        raise _hub_failure(settings, model_id, error) from None
    files = {name: sizes[name] for name in needed}
    if not has_weights(files):
        kind = "safetensors" if settings.hf_framework == "safetensors" else "PyTorch or safetensors"
        raise StartupError(f"{model_id} has no {kind} weights")
    left_out = {name: size for name, size in sizes.items() if name not in files}
    return Manifest(model_id, revision, str(info.sha), files, left_out)


def _custom_code(settings: Settings, model_id: str, commit: str, names: dict[str, int]) -> str | None:
    """Returns the name of the file that would serve."""
    with tempfile.TemporaryDirectory(prefix="tiffin-") as scratch:
        for name, kind in candidates(settings).items():
            if name in names and kind == "EndpointHandler":
                return name
            if name in names:
                one_file(settings, model_id, commit, scratch, name)
            elif kind == "EndpointHandler" and name != "handler.py":
                raise StartupError(f"HF_DEFAULT_PIPELINE_NAME names {name}, which is not in {model_id}")
        code = find_custom_code(Path(scratch), settings)
        return code.file.relative_to(scratch).as_posix() if code else None


def one_file(settings: Settings, model_id: str, commit: str, scratch: str, name: str) -> Path:
    return Path(hf_hub_download(model_id, name, revision=commit, local_dir=scratch, token=settings.token))


def download(settings: Settings, manifest: Manifest, folder: Path, local_dir: Path | None) -> None:
    missing = manifest.missing(folder)
    if not missing:  # The files were cached, or another worker has downloaded them.
        return
    size = sum(manifest.files[name] for name in missing)
    logger.info("Downloading %s to %s", manifest.model_id, folder)
    try:
        # A snapshot holds only links; the bytes go elsewhere in its repository's folder.
        with logged_progress(local_dir or folder.parent.parent, size):
            snapshot_download(
                manifest.model_id,
                revision=manifest.commit,
                allow_patterns=[glob.escape(name) for name in missing],
                local_dir=local_dir,
                token=settings.token,
            )
    except Exception as error:
        raise _hub_failure(settings, manifest.model_id, error) from None
    # When the Hub goes away, snapshot_download returns whatever it has.
    if missing := manifest.missing(folder):
        raise StartupError(f"the download of {manifest.model_id} stopped before {missing[0]}; start again to resume")


def disk_failure(settings: Settings, model_id: str, error: OSError) -> StartupError:
    in_home = str(error.filename).startswith(constants.HF_HOME)
    variable = "HF_MODEL_DIR" if settings.hf_model_dir and not in_home else "HF_HOME"
    return StartupError(f"cannot store {model_id} ({error}): set {variable} to a writable folder")


def _hub_failure(settings: Settings, model_id: str, error: Exception) -> StartupError:
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return disk_failure(settings, model_id, error)
    if constants.HF_HUB_OFFLINE:
        return StartupError(f"HF_HUB_OFFLINE keeps {model_id} from being downloaded")
    if isinstance(error, RevisionNotFoundError):
        return StartupError(f"{model_id} has no revision {quoted(settings.hf_revision)} (HF_REVISION)")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return StartupError(
            f"the Hub refused {model_id} ({status}): check its name and revision. If it is private or gated, "
            "ask for access on its page, then run `hf auth login` or set HF_TOKEN"
        )
    return StartupError(f"cannot fetch {model_id} from the Hub ({one_line(error, 200)})")
