"""Whole files, written atomically, with a message for each way that a disk can fail."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fnrl.core.errors import FnrlError

UNFINISHED = ".partial"
CHECKSUM = "crc32"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FnrlError(
            f"cannot write {path}: {error.strerror or error}; earlier checkpoints are intact, "
            "so make room or allow writing there, and run again"
        ) from error


def write_bytes(path: Path, data: bytes, durable: bool = True) -> None:
    """Readers see the old file or the new one. If `durable`, so they do after a power cut."""
    unfinished = path.with_name(path.name + UNFINISHED)
    with writing(path):
        try:
            with unfinished.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            unfinished.replace(path)
        except OSError:
            with suppress(OSError):
                unfinished.unlink()
            raise


def copy_file(source: Path, target: Path) -> None:
    """No stored file is ever changed in place, so the two share their bytes where they can."""
    try:
        target.hardlink_to(source)
    except OSError:
        write_bytes(target, source.read_bytes())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """A safetensors file, with `notes` as JSON in its metadata."""
    separate = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    write_bytes(path, save(separate, {"fnrl": json.dumps(notes)}))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except FileNotFoundError:
        raise FnrlError(f"{path} is missing") from None
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise FnrlError(f"{path} is truncated or damaged ({error})") from None


def read_notes(path: Path) -> Any:
    """A file's notes. Reading them also checks that the file is whole."""
    with _opened(path) as file:
        return json.loads((file.metadata() or {}).get("fnrl", ""))


def read_tensors(path: Path, prefix: str = "", row: int | None = None) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, or one row of each, detached from the file."""
    with _opened(path) as file:
        names = file.keys()
        mapped = {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
        return {name: (x if row is None else x[row]).clone() for name, x in mapped.items()}
