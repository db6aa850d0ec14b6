"""The user's own modules, for nodes that do not have them. What a script or a notebook defines travels in pickles."""

import importlib.machinery
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

Sources = dict[str, dict[str, bytes]]  # by the folder that they are imported from, and by their path within it

_INSTALLED = {"site-packages", "dist-packages"}
_COMPILED = tuple(importlib.machinery.EXTENSION_SUFFIXES)


def gather_sources() -> Sources:
    """Every module that this process has imported from outside its installed packages, with the rest of its package."""
    standard_library = Path(sysconfig.get_path("stdlib"))
    files: dict[tuple[Path, str], set[Path]] = defaultdict(set)  # by their folder and their outermost name
    for name, module in list(sys.modules.items()):
        names = name.split(".")
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "").absolute()
        if names[0] == "oribi" or _INSTALLED & set(file.parts) or file.is_relative_to(standard_library):
            continue
        is_package = file.name == "__init__.py"
        place = file.parent if is_package else file.with_name(file.name.partition(".")[0] or "_")
        if list(place.parts[-len(names) :]) == names and file.is_file():  # Otherwise no import would find it.
            files[place.parents[len(names) - 1], names[0]] |= set(place.rglob("*.py")) if is_package else {file}
    sources: Sources = defaultdict(dict)
    for (folder, _), own in files.items():
        if not any(file.name.endswith(_COMPILED) for file in own):  # Such a package must be installed on the nodes.
            sources[str(folder)] |= {str(file.relative_to(folder)): file.read_bytes() for file in own if file.is_file()}
    return dict(sources)


def make_importable(sources: Sources, scratch: Path) -> None:
    """Puts them first on `sys.path`: in place if this node has the very same files, and else as copies in `scratch`."""
    for number, (origin, files) in enumerate(sources.items()):
        folder = Path(origin)
        if not all(_holds(folder / name, text) for name, text in files.items()):
            folder = scratch / str(number)
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text)
        sys.path.insert(number, str(folder))


def _holds(file: Path, text: bytes) -> bool:
    try:
        return file.read_bytes() == text
    except OSError:
        return False
