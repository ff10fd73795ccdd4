"""Runs a shell in which the copies in a host's cache lie at the launcher's own paths.

Under --sync, the launcher (the `dsrun` command) has copied its Python and project into a cache
folder on this host. This builds a new root folder in a mount namespace, which needs no privilege,
and mounts the copies in it. Everything else in that root is the host's own.

The copied interpreter runs this file before any package can be found, so it uses the standard
library alone. Its argument is a `Plan` as JSON, in hexadecimal.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

PRIVATE_FOLDER = "/.dsrun"  # In memory, and seen only in this namespace.
# Linux's CLONE_NEWNS and CLONE_NEWUSER, and below them its MS_ flags for mount.
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _UNBINDABLE, _SLAVE = 0x1000, 0x4000, 1 << 17, 1 << 19


class Plan(NamedTuple):
    """What to mount where.

    `copies` and `libraries` map each of the launcher's paths to its place in the `cache`. A library
    is mounted only if the host lacks it. `links` are the symbolic links to make, with their
    targets, and `environ` has variables for the shell.
    """

    cache: str
    copies: dict[str, str]
    libraries: dict[str, str]
    links: dict[str, str]
    environ: dict[str, str]


def _call(name: str, *arguments: object) -> None:
    """Call a function of the C library, and raise OSError if it fails."""
    words = [os.fsencode(one) if isinstance(one, str) else one for one in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*words):
        raise OSError(number := ctypes.get_errno(), f"{name}{arguments}: {os.strerror(number)}")


def _mount(source: str | None, target: str, flags: int, kind: str | None = None) -> None:
    _call("mount", source, target, kind, ctypes.c_ulong(flags), "mode=755" if kind else None)


def _unshare() -> None:
    """Enter a mount namespace of this process's own.

    The user stays the same, and has the right to mount until the next program starts.
    """
    user, group = os.getuid(), os.getgid()
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        # Without privileges, it takes a user namespace too, in which the ids map to themselves.
        _call("unshare", _NEW_MOUNTS | _NEW_USERS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    # Mounts that are made here must not show outside the namespace.
    _mount(None, "/", _RECURSIVE | _SLAVE)


def _bind(source: str, target: str) -> None:
    """Mount `source` at `target`, which is created if it is missing."""
    if not os.path.lexists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mkdir(target) if os.path.isdir(source) else Path(target).touch()
    _mount(source, target, _BIND | _RECURSIVE)


def _mirror(root: str, folder: Path, missing: set[Path]) -> None:
    """Show the host's entries of a folder in the new `root`, but for those that lead to a `missing`
    path.

    The user may not be able to create a mount point in the host's own folders. So a folder that
    leads to one is made anew in memory, and its entries are mirrored in turn. For the missing path
    /home/me/project, that holds for /home and /home/me.
    """
    leading = {
        folder / path.relative_to(folder).parts[0] for path in missing if folder in path.parents
    }
    os.makedirs(f"{root}{folder}", exist_ok=True)
    with contextlib.suppress(OSError):
        for entry in set(folder.iterdir()) - leading:
            with contextlib.suppress(OSError):  # It has gone, or the user may not see it.
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), f"{root}{entry}")
                else:
                    _bind(str(entry), f"{root}{entry}")
    for entry in leading - missing:
        _mirror(root, entry, missing)


def _missing(plan: Plan) -> set[Path]:
    """The paths of copies and links that this host lacks, and that must be made in the new root.

    A path that lies within another copy is left out, since it is made in that copy.
    """

    def is_there(path: str) -> bool:
        """Whether the host has the same link or the same kind of entry there, with no link above
        it.
        """
        if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
            return False
        if os.path.islink(path) or path in plan.links:
            return os.path.islink(path) and os.readlink(path) == plan.links.get(path)
        return os.path.exists(path) and os.path.isdir(path) == os.path.isdir(plan.copies[path])

    outermost = [
        path
        for path in [*plan.copies, *plan.links]
        if not plan.copies.keys() & set(map(str, Path(path).parents))
    ]
    return {Path(path) for path in outermost if not is_there(path)}


def _lacking(libraries: dict[str, str]) -> dict[str, str]:
    """The copied libraries that the host lacks, as a map from where to mount each to its copy.

    They are mounted beside the host's C library, where its loader looks.
    """
    mapped = [line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    libc = next(path for path in mapped if Path(path).name.startswith(("libc.so", "libc-")))
    places = {str(Path(libc).with_name(Path(path).name)): path for path in libraries}
    return {place: libraries[path] for place, path in places.items() if not os.path.lexists(place)}


def enter(plan: Plan) -> None:
    """Build the new root folder, with the copies mounted in it, and change into it."""
    plan.copies.update(_lacking(plan.libraries))
    os.makedirs(root := os.path.realpath(f"{plan.cache}/root"), exist_ok=True)
    missing = _missing(plan)
    _unshare()
    _mount("tmpfs", root, 0, "tmpfs")
    # The new root lies within the host's folders, and must not be mirrored into itself.
    _mount(None, root, _UNBINDABLE)
    _mirror(root, Path("/"), missing)
    os.mkdir(root + PRIVATE_FOLDER, 0o700)
    for path in sorted(plan.copies):
        _bind(plan.copies[path], root + path)
    for path, target in plan.links.items():
        place = root + path
        if not (os.path.islink(place) and os.readlink(place) == target):
            os.makedirs(os.path.dirname(place), exist_ok=True)
            Path(place).unlink(missing_ok=True)
            os.symlink(target, place)
    os.chroot(root)
    os.chdir("/")


if __name__ == "__main__":
    given = Plan(*json.loads(bytes.fromhex(sys.argv[1])))
    try:
        enter(given)
    except OSError as error:
        sys.exit(f"--sync can't put its copies in place: {error}")
    # That variable was set only so that this interpreter could start from the cache.
    del os.environ["LD_LIBRARY_PATH"]
    os.execvpe("sh", ["sh", "-s"], {**os.environ, **given.environ})
