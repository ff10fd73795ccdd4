"""Finds what --sync must copy to a host: the interpreter, the packages, the project and data.

The other host needs no Python of its own. Each `Tree` is copied into a folder of its own in a cache
there, and is then mounted at the paths that it has here. glibc is never copied, so that host's must
be recent enough.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import hashlib
import json
import os
import platform
import re
import socket
import subprocess
import sys
import sysconfig
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import dsrun
from dsrun.logs import LOGGER

_SYSTEM_PREFIXES = "/", "/usr", "/usr/local"
# The entries of a Python prefix that are copied where the whole prefix must not be.
_OF_A_VENV = "bin", "etc", "lib", "lib64", "libexec", "pyvenv.cfg", "share"
# The folders of conda's base prefix that hold its builds, other environments and downloads.
_OF_CONDA_ITSELF = "conda-bld", "envs", "pkgs"
_OF_GLIBC = re.compile(r"ld-|lib(c|m|dl|rt|util|pthread|resolv|anl|mvec)\.so")
# The minor version of glibc for each wheel tag that does not spell it out.
_OLD_TAGS = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}
_SUBMODULE = "160000 "  # git's file mode for a submodule.


@dataclasses.dataclass
class Tree:
    """What one rsync copies, into a folder of its own: the `roots`, less the paths `left_out`.

    All paths are absolute, and no folder in them is a symbolic link. `title` is for messages.
    """

    title: str
    roots: list[str]
    left_out: list[str] = dataclasses.field(default_factory=list)
    # Its files are edited by hand, so two versions may be from the same second, and rsync must
    # compare their times more finely.
    is_edited: bool = False

    @property
    def name(self) -> str:
        """The name of its folder in a host's cache. It is the same in every launch from here."""
        return hashlib.sha256(
            repr([socket.gethostname(), self.title, self.roots]).encode()
        ).hexdigest()[:16]


@dataclasses.dataclass
class Contents:
    """All that --sync copies. The first tree has the interpreter, the packages, and the system's
    `libraries`.
    """

    trees: list[Tree]
    # The symbolic links on the way to any of the trees, each with its target.
    links: dict[str, str]
    libraries: list[str]

    def tree_of(self, path: str) -> Tree:
        """The innermost tree that holds a path."""
        holders = [(root, tree) for tree in self.trees for root in tree.roots if _is_in(path, root)]
        return max(holders, key=lambda pair: len(pair[0]))[1]

    def least_glibc(self) -> int:
        """The minor version of glibc that the interpreter and the wheels need."""
        binaries = (Path(path).read_bytes() for path in [sys.executable, *self.libraries])
        needed = [int(n) for data in binaries for n in re.findall(rb"GLIBC_2\.(\d+)", data)]
        for folder in filter(os.path.isdir, sys.path):
            for record in Path(folder).glob("*.dist-info/WHEEL"):
                tags = re.findall(
                    r"manylinux(?:_2_)?\d+|-linux_", record.read_text(errors="replace")
                )
                # A wheel with several tags runs on the oldest glibc of them.
                needed.append(min(map(_glibc_of, tags), default=0))
        return max(needed, default=0)


def own_glibc() -> int:
    """The minor version of this host's glibc."""
    return int((platform.libc_ver()[1] or "2.0").split(".")[1])


def _glibc_of(tag: str) -> int:
    """The minor version of glibc that a wheel's platform tag needs.

    A plain "linux" wheel was probably built here, and so may need this host's version.
    """
    return own_glibc() if tag == "-linux_" else _OLD_TAGS.get(tag) or int(tag.rpartition("_")[2])


def gather(data: Sequence[Path]) -> Contents:
    """Find what to copy: Python with its packages, each project that it imports from, and the
    `data` paths.
    """
    sources = [os.getcwd(), os.path.dirname(dsrun.__path__[0]), *_editable_folders()]
    searched = [path for path in sys.path if path and os.path.exists(path)]
    installed = [*_interpreter(), *(path for path in searched if path.endswith("-packages"))]
    roots = _outermost(map(os.path.realpath, installed))
    libraries = _libraries()
    left_out = [f"{sys.base_prefix}/{name}" for name in _OF_CONDA_ITSELF]
    # The base Python's own packages are of no use to a virtual environment that can't see them.
    if (unused := sysconfig.get_path("purelib", vars={"base": sys.base_prefix})) not in sys.path:
        left_out.append(unused)
    # The environment in use may itself lie in one of those folders, such as conda's envs.
    left_out = [
        p for p in map(os.path.realpath, left_out) if not _is_in(os.path.realpath(sys.prefix), p)
    ]
    # A library's name is often a link, so the file that it leads to is copied too.
    files = [name for path in libraries for name in (path, os.path.realpath(path))]
    trees = [Tree("Python and its packages", _outermost([*roots, *files]), left_out)]
    others = map(os.path.realpath, [*sources, *searched])
    trees += _projects(path for path in others if not any(_is_in(path, root) for root in roots))
    trees += [
        Tree(f"the data in {root}", [root]) for root in _outermost(map(os.path.realpath, data))
    ]
    # The trees hold resolved paths. The program may use these unresolved ones, so the links in them
    # have to be made on the other host too.
    named = [
        sys.executable,
        os.environ.get("PWD", "/"),
        *installed,
        *sources,
        *searched,
        *map(str, data),
    ]
    return Contents(
        trees, dict(link for path in named for link in _links_to(Path(path))), libraries
    )


def _is_in(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def _outermost(paths: Iterable[str]) -> list[str]:
    """The paths that lie in none of the others."""
    found = sorted(set(paths))
    return [path for path in found if not any(_is_in(path, p) for p in found if p != path)]


def _interpreter() -> Iterator[str]:
    """The files and folders that make up this Python, but never a whole system prefix or home
    folder.
    """
    yield from (os.path.realpath(sys.executable), sysconfig.get_path("stdlib"))
    for prefix in {sys.prefix, sys.base_prefix}.difference(_SYSTEM_PREFIXES):
        # A prefix that holds the project or the home folder holds more than Python.
        is_shared = _is_in(os.getcwd(), prefix) or _is_in(str(Path.home()), prefix)
        parts = [f"{prefix}/{name}" for name in _OF_A_VENV] if is_shared else [prefix]
        yield from filter(os.path.exists, parts)


def _libraries() -> list[str]:
    """The shared libraries beyond glibc that the interpreter and the standard library are linked
    to.
    """
    modules = glob.glob(f"{glob.escape(sysconfig.get_path('stdlib'))}/lib-dynload/*.so")
    # The loader lists what all of them need at once, where ldd would take a process for each.
    listing = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": ":".join(modules)}
    listed = subprocess.run([sys.executable], env=os.environ | listing, capture_output=True).stdout
    paths = [Path(path) for path in re.findall(r"=> (/.*) \(0x", os.fsdecode(listed))]
    return sorted({str(p.parent.resolve() / p.name) for p in paths if not _OF_GLIBC.match(p.name)})


def _editable_folders() -> Iterator[str]:
    """The source folders of the packages that are installed as editable."""
    for folder in filter(os.path.isdir, sys.path):
        for record in Path(folder).glob("*.dist-info/direct_url.json"):
            with contextlib.suppress(OSError, ValueError, KeyError):
                about = json.loads(record.read_bytes())
                path = urllib.parse.unquote(urllib.parse.urlsplit(about["url"]).path)
                if about["dir_info"]["editable"] and os.path.isdir(path):
                    yield path


def _projects(folders: Iterable[str]) -> list[Tree]:
    """A tree for each folder's git repository, or else for that folder, without what git
    ignores.
    """
    trees: dict[str, Tree] = {}
    for folder in sorted(set(folders)):
        # Skip a folder that an earlier tree copies already.
        if any(
            _is_in(folder, root) and not any(_is_in(folder, path) for path in tree.left_out)
            for root, tree in trees.items()
        ):
            continue
        # `ignored` is None where there is no repository that may be copied as a whole.
        top = "".join(_git(folder, "rev-parse", "--show-toplevel")).rstrip("\n")
        ignored = _ignored(top) if top and not _holds_home(top) else None
        # In that case, or if git ignores this very folder, the folder is copied by itself. In an
        # ignored folder git would ignore everything, so nothing is left out of it.
        if ignored is None or any(_is_in(folder, path) for path in ignored):
            top, ignored = folder, [] if ignored else _ignored(folder)
        if _holds_home(top):
            LOGGER.warning("--sync leaves out %s, which holds your private files.", top)
        else:
            trees[top] = Tree(f"the project in {top}", [top], [*ignored, f"{top}/.git"], True)
    return list(trees.values())


def _holds_home(folder: str) -> bool:
    return _is_in(str(Path.home().resolve()), folder)


def _ignored(folder: str) -> list[str]:
    """The paths that git ignores in a folder and in its submodules."""
    names = _git(folder, "ls-files", "-z", "-oi", "--exclude-standard", "--directory")
    staged = _git(folder, "ls-files", "-z", "--stage")
    inner = [line.partition("\t")[2] for line in staged if line.startswith(_SUBMODULE)]
    checked_out = [f"{folder}/{name}" for name in inner if os.path.exists(f"{folder}/{name}/.git")]
    return [f"{folder}/{name.rstrip('/')}" for name in names] + [
        path for each in checked_out for path in _ignored(each)
    ]


def _git(folder: str, *arguments: str) -> list[str]:
    """The NUL-separated entries that a git command prints. Empty outside a repository, or without
    git.
    """
    # git would refuse a repository of another user's, whose ignored files would then be copied. So
    # every repository is trusted, but its fsmonitor hook, which could run any program, is turned
    # off.
    trust = "-c", "safe.directory=*", "-c", "core.fsmonitor=false"
    with contextlib.suppress(OSError):
        done = subprocess.run(["git", *trust, "-C", folder, *arguments], capture_output=True)
        return list(filter(None, os.fsdecode(done.stdout).split("\0")))
    return []


def _links_to(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each symbolic link that is followed on the way to `path`, with its target."""
    for step in [*reversed(path.absolute().parents), path.absolute()]:
        if step.is_symlink() and step.exists():
            place = step.parent.resolve() / step.name
            yield str(place), (target := os.readlink(place))
            yield from _links_to(place.parent / target)
