"""Turns the settings into a folder that holds a whole model, or into a GGUF file."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tiffin.config.settings import DEFAULT_MODEL_DIR, Settings, users_path
from tiffin.errors import StartupError, quoted
from tiffin.hub.clouds import cloud_folder
from tiffin.hub.custom import candidates, find_custom_code, is_serving_code
from tiffin.hub.download import ask_hub, disk_failure, download, wanted_revision
from tiffin.hub.files import has_weights, is_empty, list_folder, model_files, read_json
from tiffin.hub.gguf import pick_gguf, split_quantization
from tiffin.hub.manifest import FOLDER_MANIFEST, Manifest, cache_manifest
from tiffin.hub.trust import Untrusted

logger = logging.getLogger(__name__)

_LOCK = ".tiffin-download.lock"


def model_folder(settings: Settings) -> Path:
    """Returns the model's folder or, for a model in GGUF, its file."""
    return _named_gguf(settings) or _gguf_or(_whole_folder(settings), settings)


def folder_at_hand(settings: Settings) -> Path | None:
    """Does the same if that takes no download. A cached copy may be older than the Hub's."""
    if file := _named_gguf(settings):
        return file
    folder = _folder_at_hand(settings)
    with suppress(StartupError):  # The cache may hold only another quantization.
        return folder and _gguf_or(folder, settings)
    return None


def _named_gguf(settings: Settings) -> Path | None:
    named = str(settings.hf_model_dir or settings.hf_model_id)
    if not named.lower().endswith(".gguf") or (path := users_path(named)).is_dir():
        return None
    if not path.is_file() and (settings.hf_model_dir or named.startswith((".", "/", "~")) or "/" not in named):
        raise StartupError(f"there is no file {path}")
    return path if path.is_file() else None


def _gguf_or(folder: Path, settings: Settings) -> Path:
    quantization = split_quantization(settings.hf_model_id or "")[1]
    name = not find_custom_code(folder, settings) and pick_gguf(list_folder(folder), quantization, settings.model_name)
    return folder / name if name else folder


def _whole_folder(settings: Settings) -> Path:
    model_id, folder = split_quantization(settings.hf_model_id or "")[0], settings.hf_model_dir
    if not model_id:
        from_cloud = None if folder and not is_empty(folder) else cloud_folder(settings)
        return _given_folder(from_cloud or folder or DEFAULT_MODEL_DIR, settings)
    if folder and not is_empty(folder) and not (folder / FOLDER_MANIFEST).exists():
        logger.info("%s is not empty, so it is served and HF_MODEL_ID only names it", folder)
        return _given_folder(folder, settings)
    if Path(model_id).is_dir():
        return _given_folder(Path(model_id).absolute(), settings)
    _require_hub_id(model_id)
    try:
        return _fill_folder(settings, model_id, folder) if folder else _fill_cache(settings, model_id)
    except OSError as error:
        raise disk_failure(settings, model_id, error) from None


def _folder_at_hand(settings: Settings) -> Path | None:
    model_id, folder = split_quantization(settings.hf_model_id or "")[0], settings.hf_model_dir
    if folder and not is_empty(folder):
        manifest = Manifest.read(folder / FOLDER_MANIFEST)
        return None if model_id and manifest and manifest.missing(folder) else folder
    if not model_id:
        return _given_folder(folder or DEFAULT_MODEL_DIR, settings)
    if Path(model_id).is_dir():
        return _given_folder(Path(model_id).absolute(), settings)
    _require_hub_id(model_id)
    return _whole_snapshot(_cached_repo(model_id), settings)


def _require_hub_id(model_id: str) -> None:
    try:
        validate_repo_id(model_id)
    except HFValidationError:
        raise StartupError(f"HF_MODEL_ID={quoted(model_id, 200)} is not a Hub id or a folder") from None


def _cached_repo(model_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model_id, repo_type="model")


def base_model_folder(folder: Path, settings: Settings) -> Path | None:
    """Returns the folder of the model that a PEFT adapter was trained on, or None if `folder` holds a whole model."""
    return model_folder(base) if (base := base_settings(folder, settings)) else None


def base_settings(folder: Path, settings: Settings) -> Settings | None:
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
    return settings.model_copy(update=base)


def _given_folder(folder: Path, settings: Settings) -> Path:
    manifest = Manifest.read(folder / FOLDER_MANIFEST)
    if manifest and _is_unfinished(manifest, folder, settings):
        raise StartupError(
            f"{folder} holds an unfinished download; set HF_MODEL_ID={manifest.model_id} too, to finish it"
        )
    if is_empty(folder):
        state = "is empty" if folder.is_dir() else "is not a folder"
        raise StartupError(f"set HF_MODEL_ID to a Hub model, or HF_MODEL_DIR to a model's folder ({folder} {state})")
    return folder


def _fill_folder(settings: Settings, model_id: str, folder: Path) -> Path:
    def own_manifest() -> Manifest | None:
        manifest = Manifest.read(folder / FOLDER_MANIFEST)
        revision = wanted_revision(settings)
        if manifest and (manifest.model_id != model_id or revision not in (manifest.revision, manifest.commit)):
            raise StartupError(
                f"{folder} holds {manifest.model_id} at {manifest.revision}, not {model_id} at {revision}; "
                "empty it, or choose another HF_MODEL_DIR"
            )
        return manifest

    manifest = own_manifest()
    if manifest is None or manifest.missing(folder):  # A finished folder may be read-only, so it is not locked.
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):
            manifest = own_manifest() or ask_hub(settings, model_id)
            manifest.write(folder / FOLDER_MANIFEST)
            download(settings, manifest, folder, local_dir=folder)
    manifest = _widened(_with_left_out(manifest, folder, settings), folder, settings)
    if manifest.missing(folder):
        with FileLock(folder / _LOCK):
            manifest.write(folder / FOLDER_MANIFEST)
            download(settings, manifest, folder, local_dir=folder)
    return folder


def _is_unfinished(manifest: Manifest, folder: Path, settings: Settings) -> bool:
    return bool(manifest.missing(folder) or _widened(manifest, folder, settings).missing(folder))


def _widened(manifest: Manifest, folder: Path, settings: Settings) -> Manifest:
    """Adds the left-out files if the repository's custom code will serve, since that code may read any of them."""
    if not manifest.left_out or not (code := _repository_code(manifest, folder, settings)):
        return manifest
    if not settings.hf_trust_remote_code:
        raise Untrusted(manifest.model_id, code)
    return manifest.whole()


def _repository_code(manifest: Manifest, folder: Path, settings: Settings) -> str | None:
    """Returns the name of the file that would serve, unless it is the operator's own."""
    names = manifest.whole().files
    for name in candidates(settings):
        if is_serving_code(folder, name, settings):
            return name if name in names else None
        if name in names and not (folder / name).is_file():
            return name
    return None


def _with_left_out(manifest: Manifest, folder: Path, settings: Settings) -> Manifest:
    """Asks the Hub which files were left out, if the manifest does not say. With no answer, the folder serves as is."""
    if manifest.left_out is None and settings.hf_trust_remote_code and _repository_code(manifest, folder, settings):
        with suppress(StartupError, OSError):
            names = ask_hub(settings.model_copy(update={"hf_revision": manifest.commit}), manifest.model_id).files
            manifest = replace(manifest, left_out={name: names[name] for name in names.keys() - manifest.files})
            with FileLock(folder / _LOCK):
                manifest.write(folder / FOLDER_MANIFEST)
    return manifest


def _fill_cache(settings: Settings, model_id: str) -> Path:
    repo = _cached_repo(model_id)
    try:
        return _current_snapshot(settings, model_id, repo)
    except Untrusted:  # Serving an older copy would hide the choice from the operator.
        raise
    except StartupError as error:
        snapshot = _whole_snapshot(repo, settings)
        if snapshot is None:
            raise StartupError(f"{error}. The cache has no whole copy") from None
        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        logger.log(level, "Serving the cached copy: %s", error)
        return snapshot


def _current_snapshot(settings: Settings, model_id: str, repo: Path) -> Path:
    manifest = ask_hub(settings, model_id)
    snapshot = repo / "snapshots" / manifest.commit
    try:
        repo.mkdir(parents=True, exist_ok=True)
        with FileLock(repo / _LOCK):
            manifest.write(cache_manifest(repo, manifest.commit))
            download(settings, manifest, snapshot, local_dir=None)
            # We download by commit, which leaves out the branch's name that an offline start needs.
            if manifest.revision != manifest.commit:
                ref = repo / "refs" / manifest.revision
                ref.parent.mkdir(parents=True, exist_ok=True)
                if not ref.is_file() or ref.read_text() != manifest.commit:
                    ref.write_text(manifest.commit)
    except OSError as error:
        if manifest.missing(snapshot):  # A complete snapshot may be read-only.
            raise disk_failure(settings, model_id, error) from None
    return snapshot


def _whole_snapshot(repo: Path, settings: Settings) -> Path | None:
    revision = wanted_revision(settings)
    ref = repo / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    snapshot = repo / "snapshots" / commit
    if manifest := Manifest.read(cache_manifest(repo, commit)):
        return None if _is_unfinished(manifest, snapshot, settings) else snapshot

    # Another program filled the cache. Loading refuses a model without its tokenizer or some of its weights,
    # but sentence-transformers would quietly replace modules that were never fetched with mean pooling.
    modules_known = any((folder / "modules.json").exists() for folder in (snapshot, repo / ".no_exist" / commit))
    if (settings.hf_task or "").endswith(("-embeddings", "sentence-similarity")) and not modules_known:
        return None
    whole = has_weights(model_files(snapshot, settings.hf_framework)) or any(snapshot.rglob("*.gguf"))
    return snapshot if whole or (snapshot.is_dir() and find_custom_code(snapshot, settings)) else None
