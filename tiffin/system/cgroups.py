"""A container or a systemd unit sees the host's cores and memory, but may use only what its control groups allow."""

from collections.abc import Iterator
from pathlib import Path


def folders(controller: str, root: Path) -> Iterator[Path]:
    """Finds the folders of our control group and its ancestors, any of which may hold a limit."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            # Version 2 names no controller and has one hierarchy; version 1 has one for each.
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(group.lstrip("/"))
            yield from (mount / level for level in (own, *own.parents))


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
