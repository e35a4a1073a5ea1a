"""`my.py:name`: an object from the user's own file, or an environment id that it registers."""

import importlib.util
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from fnrl.cli.values import map_values
from fnrl.core.errors import FnrlError, unknown


def is_reference(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if value.lower().endswith(".py"):
        raise FnrlError(f"say what to take from the file, as in {value}:name")
    return value.rpartition(":")[0].lower().endswith(".py")


def short_name(text: str) -> str:
    return text.rpartition(":")[2] if is_reference(text) else text


def anchored(value: Any, base: Path) -> Any:
    """`value` with the file of every reference in it made absolute, starting from `base`."""
    return map_values(lambda x: "{}:{}".format(*_split(x, base)) if is_reference(x) else x, value)


def loaded(value: Any) -> Any:
    """`value` with every reference in it replaced by its object."""
    return map_values(lambda x: _object(*_split(x, Path())) if is_reference(x) else x, value)


def _split(reference: str, base: Path) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    return (base / Path(file).expanduser()).resolve(), name


def _object(path: Path, name: str) -> Any:
    names = vars(_module(path))
    if name in names:
        return names[name]
    from gymnasium import registry

    if name in registry:
        return name
    raise unknown(f"name in {path.name}:", name, (n for n in names if n[0] != "_"))


def _module(path: Path) -> ModuleType:
    """Import a file once. Its objects go to workers by value, so later edits cannot reach them."""
    import cloudpickle

    if not path.is_file():
        raise FnrlError(f"there is no file {path}")
    source = path.read_bytes()
    name = f"_file_{zlib.crc32(bytes(path) + source):08x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_loader(name, None)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # for the files beside it
    try:
        exec(compile(source, path, "exec"), vars(module))  # no cached bytecode hides a quick edit
    except Exception as error:
        del sys.modules[name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        detail = " ".join(str(error).split())
        raise FnrlError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {detail}") from error
    cloudpickle.register_pickle_by_value(module)
    return module
