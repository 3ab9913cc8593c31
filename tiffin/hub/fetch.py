"""Turns the settings into a folder that holds a whole model."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tiffin.errors import StartupError, quoted
from tiffin.hub.clouds import cloud_folder
from tiffin.hub.custom import candidates, find_custom_code, is_serving_code
from tiffin.hub.download import ask_hub, disk_failure, download, wanted_revision
from tiffin.hub.files import has_weights, is_empty, model_files, read_json
from tiffin.hub.receipt import FOLDER_RECEIPT, Receipt, cache_receipt
from tiffin.hub.trust import Untrusted
from tiffin.settings import DEFAULT_MODEL_DIR, Settings

logger = logging.getLogger(__name__)

_LOCK = ".tiffin-download.lock"


def model_folder(settings: Settings) -> Path:
    model_id, folder = settings.hf_model_id, settings.hf_model_dir
    if not model_id:
        from_cloud = None if folder and not is_empty(folder) else cloud_folder(settings)
        return _given_folder(from_cloud or folder or DEFAULT_MODEL_DIR, settings)
    if folder and not is_empty(folder) and not (folder / FOLDER_RECEIPT).exists():
        logger.info("%s is not empty, so it is served and HF_MODEL_ID only names it", folder)
        return _given_folder(folder, settings)
    if Path(model_id).is_dir():
        return _given_folder(Path(model_id).absolute(), settings)
    try:
        validate_repo_id(model_id)
    except HFValidationError:
        raise StartupError(f"HF_MODEL_ID={quoted(model_id, 200)} is not a Hub id or a folder") from None
    try:
        return _fill_folder(settings, model_id, folder) if folder else _fill_cache(settings, model_id)
    except OSError as error:
        raise disk_failure(settings, model_id, error) from None


def base_model_folder(folder: Path, settings: Settings) -> Path | None:
    """The model that a PEFT adapter was trained on; None if the folder holds a whole model."""
    adapter = read_json(folder / "adapter_config.json", {})
    if not adapter or not any(folder.glob("adapter_model.*")):
        return None
    name = adapter.get("base_model_name_or_path")
    if not name:
        raise StartupError(f"{folder / 'adapter_config.json'} names no base_model_name_or_path")
    base = {
        "hf_model_id": str(folder / name) if (folder / name).is_dir() else name,
        "hf_model_dir": None,
        "hf_revision": adapter.get("revision"),
        "ignore_custom_handler": True,
    }
    return model_folder(settings.model_copy(update=base))


def _given_folder(folder: Path, settings: Settings) -> Path:
    receipt = Receipt.read(folder / FOLDER_RECEIPT)
    if receipt and (receipt.missing(folder) or _widened(receipt, folder, settings).missing(folder)):
        raise StartupError(
            f"{folder} holds an unfinished download; set HF_MODEL_ID={receipt.model_id} too, to finish it"
        )
    if is_empty(folder):
        state = "is empty" if folder.is_dir() else "is not a folder"
        raise StartupError(f"set HF_MODEL_ID to a Hub model, or HF_MODEL_DIR to a model's folder ({folder} {state})")
    return folder


def _fill_folder(settings: Settings, model_id: str, folder: Path) -> Path:
    def own_receipt() -> Receipt | None:
        receipt = Receipt.read(folder / FOLDER_RECEIPT)
        revision = wanted_revision(settings)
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
            receipt = own_receipt() or ask_hub(settings, model_id)
            receipt.write(folder / FOLDER_RECEIPT)
            download(settings, receipt, folder, local_dir=folder)
    receipt = _widened(_with_left_out(receipt, folder, settings), folder, settings)
    if receipt.missing(folder):
        with FileLock(folder / _LOCK):
            receipt.write(folder / FOLDER_RECEIPT)
            download(settings, receipt, folder, local_dir=folder)
    return folder


def _widened(receipt: Receipt, folder: Path, settings: Settings) -> Receipt:
    """Custom code may read any of its repository's files, and a download that ignored it took only the model's."""
    if not receipt.left_out or not (code := _repository_code(receipt, folder, settings)):
        return receipt
    if not settings.hf_trust_remote_code:
        raise Untrusted(receipt.model_id, code)
    return receipt.whole()


def _repository_code(receipt: Receipt, folder: Path, settings: Settings) -> str | None:
    """Returns the name of the file that would serve, unless it is the operator's own."""
    names = receipt.whole().files
    for name in candidates(settings):
        if is_serving_code(folder, name, settings):
            return name if name in names else None
        if name in names and not (folder / name).is_file():
            return name
    return None


def _with_left_out(receipt: Receipt, folder: Path, settings: Settings) -> Receipt:
    """Asks the Hub if the folder does not say what was left out. Without an answer, the folder serves as it is."""
    if receipt.left_out is None and settings.hf_trust_remote_code and _repository_code(receipt, folder, settings):
        with suppress(StartupError, OSError):
            names = ask_hub(settings.model_copy(update={"hf_revision": receipt.commit}), receipt.model_id).files
            receipt = replace(receipt, left_out={name: names[name] for name in names.keys() - receipt.files})
            with FileLock(folder / _LOCK):
                receipt.write(folder / FOLDER_RECEIPT)
    return receipt


def _fill_cache(settings: Settings, model_id: str) -> Path:
    repo = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model_id, repo_type="model")
    try:
        return _current_snapshot(settings, model_id, repo)
    except Untrusted:  # an older copy would hide the choice from the operator
        raise
    except StartupError as error:
        snapshot = _whole_snapshot(repo, settings)
        if snapshot is None:
            raise StartupError(f"{error}. The cache has no whole copy") from None
        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        logger.log(level, "Serving the cached copy: %s", error)
        return snapshot


def _current_snapshot(settings: Settings, model_id: str, repo: Path) -> Path:
    receipt = ask_hub(settings, model_id)
    snapshot = repo / "snapshots" / receipt.commit
    try:
        repo.mkdir(parents=True, exist_ok=True)
        with FileLock(repo / _LOCK):
            receipt.write(cache_receipt(repo, receipt.commit))
            download(settings, receipt, snapshot, local_dir=None)
            # We download by commit, which leaves out the branch's name that an offline start needs.
            if receipt.revision != receipt.commit:
                ref = repo / "refs" / receipt.revision
                ref.parent.mkdir(parents=True, exist_ok=True)
                if not ref.is_file() or ref.read_text() != receipt.commit:
                    ref.write_text(receipt.commit)
    except OSError as error:
        if receipt.missing(snapshot):  # a whole one may be read-only
            raise disk_failure(settings, model_id, error) from None
    return snapshot


def _whole_snapshot(repo: Path, settings: Settings) -> Path | None:
    revision = wanted_revision(settings)
    ref = repo / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshot = repo / "snapshots" / commit
    if receipt := Receipt.read(cache_receipt(repo, commit)):
        return (
            None if receipt.missing(snapshot) or _widened(receipt, snapshot, settings).missing(snapshot) else snapshot
        )

    # Another tool filled it. Loading refuses a model without its tokenizer or some of its weights,
    # but sentence-transformers would quietly replace modules that were never fetched with mean pooling.
    modules_known = any((folder / "modules.json").exists() for folder in (snapshot, repo / ".no_exist" / commit))
    if settings.hf_task in ("sentence-embeddings", "sentence-similarity") and not modules_known:
        return None
    whole = has_weights(model_files(snapshot, settings.hf_framework))
    return snapshot if whole or (snapshot.is_dir() and find_custom_code(snapshot, settings)) else None
