"""Installs a model's requirements.txt once, where only the runner sees them.

They go into a virtual environment that also sees our own packages, so pip adds only what is missing or must differ.
"""

import hashlib
import importlib
import logging
import os
import pkgutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from tiffin.config.settings import Settings
from tiffin.errors import StartupError
from tiffin.hub.trust import require_trust
from tiffin.system.folders import BUILT, build_once

logger = logging.getLogger(__name__)


def install_requirements(folder: Path, code_folder: Path, settings: Settings) -> None:
    """Makes the model's requirements importable in this process and its children."""
    file = next((at / "requirements.txt" for at in (code_folder, folder) if (at / "requirements.txt").is_file()), None)
    if file is None or settings.ignore_custom_handler:
        return
    require_trust(file, folder, settings)
    try:
        packages = overlay(file, settings.cache_dir / "requirements")
    except OSError as error:
        raise StartupError(f"cannot install {file} ({error}): set TIFFIN_CACHE_DIR to a writable folder") from None
    # We keep the copies that we hold already. Whatever imports one of these from now on gets the new one.
    shadowed = {module.name for module in pkgutil.iter_modules([str(packages)])}
    for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
        del sys.modules[name]
    sys.path.insert(0, str(packages))
    site.addsitedir(str(packages))
    importlib.invalidate_caches()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(packages), os.environ.get("PYTHONPATH"))))
    os.environ["PATH"] = os.pathsep.join((str(packages.parents[2] / "bin"), os.environ.get("PATH", os.defpath)))


def overlay(file: Path, cache: Path) -> Path:
    """Returns the site-packages of an environment that meets the file's requirements."""
    home = cache / _key(file)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    build_once(home, lambda: _install(file, home, packages))
    return packages


def _key(file: Path) -> str:
    ours = sorted({f"{each.name}=={each.version}" for each in distributions(path=_own_packages())})
    key = hashlib.sha256(repr((sys.version, sys.prefix, ours, BUILT)).encode())
    # The file may name others beside it.
    for path in sorted({file, *file.parent.glob("*requirements*.txt"), *file.parent.rglob("*.whl")}):
        key.update(path.read_bytes())
    return key.hexdigest()[:32]


def _own_packages() -> list[str]:
    return [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]


def _install(file: Path, home: Path, packages: Path) -> None:
    logger.info("Installing %s; later starts will reuse it", file)
    venv.create(home, symlinks=True, with_pip=find_spec("pip") is None)  # An environment that uv made has no pip.
    (packages / "tiffin-own.pth").write_text("\n".join(_own_packages()))
    command = [f"{home}/bin/python", "-P", "-m", "pip", "install", "--disable-pip-version-check", "-r", file.name]
    done = subprocess.run(command, cwd=file.parent, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    logger.debug("pip said:\n%s%s", done.stdout, done.stderr)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if line.lower().startswith("error")]
        raise StartupError(f"pip could not install {file}: {(errors or [done.stderr])[-1][:300]}")
