"""Turns the settings into a folder that holds a whole model."""

import errno
import glob
import logging
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tiffin.errors import StartupError, one_line, quoted
from tiffin.hub.clouds import cloud_folder
from tiffin.hub.custom import candidates, find_custom_code
from tiffin.hub.files import has_weights, is_empty, list_folder, needed_files, read_json
from tiffin.hub.progress import logged_progress
from tiffin.hub.receipt import Receipt
from tiffin.settings import DEFAULT_MODEL_DIR, Settings

logger = logging.getLogger(__name__)

_RECEIPT = ".tiffin-download.json"
_LOCK = ".tiffin-download.lock"
_HUB_TIMEOUT_SECONDS = 10


def model_folder(settings: Settings) -> Path:
    model_id, folder = settings.hf_model_id, settings.hf_model_dir
    if not model_id:
        from_cloud = None if folder and not is_empty(folder) else cloud_folder(settings)
        return _given_folder(from_cloud or folder or DEFAULT_MODEL_DIR)
    if folder and not is_empty(folder) and not (folder / _RECEIPT).exists():
        logger.info("%s is not empty, so it is served and HF_MODEL_ID only names it", folder)
        return _given_folder(folder)
    if Path(model_id).is_dir():
        return _given_folder(Path(model_id).absolute())
    try:
        validate_repo_id(model_id)
    except HFValidationError:
        raise StartupError(f"HF_MODEL_ID={quoted(model_id, 200)} is not a Hub id or a folder") from None
    try:
        return _fill_folder(settings, model_id, folder) if folder else _fill_cache(settings, model_id)
    except OSError as error:
        raise _disk_failure(settings, model_id, error) from None


def base_model_folder(folder: Path, settings: Settings) -> Path | None:
    """The model that a PEFT adapter was trained on; None if the folder holds a whole model."""
    adapter = read_json(folder / "adapter_config.json", {})
    if not adapter or not any(folder.glob("adapter_model.*")):
        return None
    name = adapter.get("base_model_name_or_path")
    if not name:
        raise StartupError(f"{folder / 'adapter_config.json'} names no base_model_name_or_path")
    return model_folder(
        settings.model_copy(
            update={
                "hf_model_id": str(folder / name) if (folder / name).is_dir() else name,
                "hf_model_dir": None,
                "hf_revision": adapter.get("revision"),
                "ignore_custom_handler": True,
            }
        )
    )


def _given_folder(folder: Path) -> Path:
    receipt = Receipt.read(folder / _RECEIPT)
    if receipt and receipt.missing(folder):
        raise StartupError(
            f"{folder} holds an unfinished download; set HF_MODEL_ID={receipt.model_id} too, to finish it"
        )
    if is_empty(folder):
        state = "is empty" if folder.is_dir() else "is not a folder"
        raise StartupError(f"set HF_MODEL_ID to a Hub model, or HF_MODEL_DIR to a model's folder ({folder} {state})")
    return folder


def _fill_folder(settings: Settings, model_id: str, folder: Path) -> Path:
    def own_receipt() -> Receipt | None:
        receipt = Receipt.read(folder / _RECEIPT)
        revision = settings.hf_revision or "main"
        if receipt and (receipt.model_id != model_id or revision not in (receipt.revision, receipt.commit)):
            raise StartupError(
                f"{folder} holds {receipt.model_id} at {receipt.revision}, not {model_id} at {revision}; "
                "empty it, or choose another HF_MODEL_DIR"
            )
        return receipt

    receipt = own_receipt()
    if receipt is None or receipt.missing(folder):  # a finished folder may be read-only
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            receipt = own_receipt() or _ask_hub(settings, model_id)
            receipt.write(folder / _RECEIPT)
            _download(settings, receipt, folder, local_dir=folder)
    return folder


def _fill_cache(settings: Settings, model_id: str) -> Path:
    repo = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model_id, repo_type="model")
    try:
        return _current_snapshot(settings, model_id, repo)
    except StartupError as error:
        snapshot = _whole_snapshot(repo, settings)
        if snapshot is None:
            raise StartupError(f"{error}. The cache has no whole copy") from None
        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        logger.log(level, "Serving the cached copy: %s", error)
        return snapshot


def _current_snapshot(settings: Settings, model_id: str, repo: Path) -> Path:
    receipt = _ask_hub(settings, model_id)
    snapshot = repo / "snapshots" / receipt.commit
    try:
        repo.mkdir(parents=True, exist_ok=True)
        with FileLock(repo / _LOCK):
            receipt.write(_cache_receipt(repo, receipt.commit))
            _download(settings, receipt, snapshot, local_dir=None)
            # We download by commit, which leaves out the branch's name that an offline start needs.
            if receipt.revision != receipt.commit:
                ref = repo / "refs" / receipt.revision
                ref.parent.mkdir(parents=True, exist_ok=True)
                if not ref.is_file() or ref.read_text() != receipt.commit:
                    ref.write_text(receipt.commit)
    except OSError as error:
        if receipt.missing(snapshot):  # a whole one may be read-only
            raise _disk_failure(settings, model_id, error) from None
    return snapshot


def _cache_receipt(repo: Path, commit: str) -> Path:
    return repo / f".tiffin-{commit}.json"


def _whole_snapshot(repo: Path, settings: Settings) -> Path | None:
    revision = settings.hf_revision or "main"
    ref = repo / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshot = repo / "snapshots" / commit
    if receipt := Receipt.read(_cache_receipt(repo, commit)):
        return None if receipt.missing(snapshot) else snapshot

    # Another tool filled it. Loading refuses a model without its tokenizer or some of its weights,
    # but sentence-transformers would quietly replace modules that were never fetched with mean pooling.
    modules_known = any((folder / "modules.json").exists() for folder in (snapshot, repo / ".no_exist" / commit))
    if settings.hf_task in ("sentence-embeddings", "sentence-similarity") and not modules_known:
        return None
    whole = has_weights(needed_files(list_folder(snapshot), settings.hf_framework))
    return snapshot if whole or (snapshot.is_dir() and find_custom_code(snapshot, settings)) else None


def _ask_hub(settings: Settings, model_id: str) -> Receipt:
    revision = settings.hf_revision or "main"
    try:
        hub = HfApi(token=settings.token)
        info = hub.model_info(model_id, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_SECONDS)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        if _has_custom_code(settings, model_id, str(info.sha), sizes):  # which may read any of the files
            return Receipt(model_id, revision, str(info.sha), sizes)
    except StartupError:
        raise
    except Exception as error:  # its HTTP client, and so its errors, change between versions
        raise _hub_failure(settings, model_id, error) from None
    files = {name: sizes[name] for name in needed_files(sizes, settings.hf_framework)}
    if not has_weights(files):
        kind = "safetensors" if settings.hf_framework == "safetensors" else "PyTorch or safetensors"
        raise StartupError(f"{model_id} has no {kind} weights")
    return Receipt(model_id, revision, str(info.sha), files)


def _has_custom_code(settings: Settings, model_id: str, commit: str, names: dict[str, int]) -> bool:
    with tempfile.TemporaryDirectory(prefix="tiffin-") as scratch:
        for name, kind in candidates(settings).items():
            if name in names and kind == "EndpointHandler":
                return True
            if name in names:
                hf_hub_download(model_id, name, revision=commit, local_dir=scratch, token=settings.token)
            elif kind == "EndpointHandler" and name != "handler.py":
                raise StartupError(f"HF_DEFAULT_PIPELINE_NAME names {name}, which is not in {model_id}")
        return find_custom_code(Path(scratch), settings) is not None


def _download(settings: Settings, receipt: Receipt, folder: Path, local_dir: Path | None) -> None:
    missing = receipt.missing(folder)
    if not missing:  # cached, or another worker was first
        return
    size = sum(receipt.files[name] for name in missing)
    logger.info("Downloading %s to %s", receipt.model_id, folder)
    try:
        # A snapshot holds only links; the bytes go elsewhere in its repository's folder.
        with logged_progress(local_dir or folder.parent.parent, size):
            snapshot_download(
                receipt.model_id,
                revision=receipt.commit,
                allow_patterns=[glob.escape(name) for name in missing],
                local_dir=local_dir,
                token=settings.token,
            )
    except Exception as error:
        raise _hub_failure(settings, receipt.model_id, error) from None
    # When the Hub goes away, snapshot_download returns whatever it has.
    if missing := receipt.missing(folder):
        raise StartupError(f"the download of {receipt.model_id} stopped before {missing[0]}; start again to resume")


def _disk_failure(settings: Settings, model_id: str, error: OSError) -> StartupError:
    in_home = str(error.filename).startswith(constants.HF_HOME)
    variable = "HF_MODEL_DIR" if settings.hf_model_dir and not in_home else "HF_HOME"
    return StartupError(f"cannot store {model_id} ({error}): set {variable} to a writable folder")


def _hub_failure(settings: Settings, model_id: str, error: Exception) -> StartupError:
    if isinstance(error, OSError) and (error.filename or error.errno == errno.ENOSPC):
        return _disk_failure(settings, model_id, error)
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
