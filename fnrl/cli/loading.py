"""`my.py:name`: an object from the user's own file, or an environment id that it registers."""

import importlib.util
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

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
    if isinstance(value, dict):
        return {key: anchored(part, base) for key, part in value.items()}
    if isinstance(value, list):
        return [anchored(part, base) for part in value]
    if not is_reference(value):
        return value
    file, _, name = value.rpartition(":")
    return f"{(base / Path(file).expanduser()).resolve()}:{name}"


def loaded(value: Any) -> Any:
    """`value` with every reference in it replaced by its object."""
    if isinstance(value, dict):
        return {key: loaded(part) for key, part in value.items()}
    if isinstance(value, list):
        return [loaded(part) for part in value]
    if not is_reference(value):
        return value
    file, _, name = value.rpartition(":")
    names = vars(_module(Path(file).expanduser().resolve()))
    if name in names:
        return names[name]
    from gymnasium import registry

    if name in registry:
        return name
    raise unknown(f"name in {Path(file).name}:", name, (n for n in names if n[0] != "_"))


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
