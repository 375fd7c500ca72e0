"""Finds the control groups whose limits hold for this process, under cgroups v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(controller: str, root: Path = Path("/")) -> list[Path]:
    """This process's group and every visible one above it, since each may set a limit."""
    folders: list[Path] = []
    for line in read_text(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path)
        for top, mount in _mounts(controller if controllers else None, root):
            # A container's mount starts at its own group, not at the machine's topmost one.
            if group.is_relative_to(top) and ".." not in group.relative_to(top).parts:
                below = group.relative_to(top)
                folders += [root / mount.lstrip("/") / level for level in (below, *below.parents)]
        # Sandboxes may list no mounts, or mounts that do not fit the group's name.
        if not any(folder.is_dir() for folder in folders):
            below = PurePosixPath(path.lstrip("/"))
            for name in {controllers, controller} if controllers else {""}:
                usual = root / "sys/fs/cgroup" / name
                folders += [usual / level for level in (below, *below.parents)]
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


def _mounts(v1_controller: str | None, root: Path) -> Iterator[tuple[str, str]]:
    """The group at the top of each mount, and where it is mounted."""
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        place, _, filesystem = (part.split() for part in line.partition(" - "))
        if v1_controller is None:
            fits = filesystem[:1] == ["cgroup2"]
        else:
            fits = filesystem[:1] == ["cgroup"] and v1_controller in filesystem[-1].split(",")
        if fits:
            yield _unescaped(place[3]), _unescaped(place[4])


def _unescaped(field: str) -> str:
    # systemd's names hold backslashes.
    return field.replace(r"\040", " ").replace(r"\134", "\\")


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
