"""Checks that the private names of BentoML and uvicorn that we set or override are still there.

Python would let us set a field that has been renamed, or override a method that nobody calls, and nothing would say so.
"""

from importlib.metadata import version

from tiffin.errors import StartupError


def require_names(owner: object, *names: str) -> None:
    """Raises StartupError unless the object or class has each of these attributes."""
    for name in names:
        if not hasattr(owner, name):
            raise changed(f"{owner.__name__ if isinstance(owner, type) else type(owner).__name__}.{name}")


def changed(what: str) -> StartupError:
    installed = " and ".join(f"{library} {version(library)}" for library in ("bentoml", "uvicorn"))
    return StartupError(f"{what} is missing from {installed}; install the versions that Tiffin's package requires")
