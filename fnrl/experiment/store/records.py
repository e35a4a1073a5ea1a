"""JSON files with a format number and a checksum: `run.json` and `study.json`."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fnrl.core.errors import FnrlError
from fnrl.core.secrets import withheld
from fnrl.experiment.store.files import CHECKSUM, write_bytes
from fnrl.experiment.store.identity import Json, to_json

Record = TypeVar("Record")


def write_record(path: Path, record: dict[str, Any]) -> None:
    """One line for each key. Secrets are withheld from the `env_kwargs` of its commands."""
    record = _without_secrets(to_json(record))
    record = record | {CHECKSUM: _checksum(record)}
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record.items()]
    write_bytes(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_record(path: Path, newest: int, parse: Callable[[Json], Record]) -> Record:
    """`parse` gets all but its checksum and its `format`, which may be no more than `newest`."""
    try:
        record = json.loads(path.read_bytes())
        is_whole = CHECKSUM not in record or record.pop(CHECKSUM) == _checksum(record)
        is_newer = (number := record.pop("format")) > newest
        if is_whole and not is_newer:
            return parse(record)
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise FnrlError(f"{path} is damaged, or not fnrl's ({error!r:.100})") from None
    if is_newer:
        raise FnrlError(
            f"{path} has format {number}, and this fnrl reads up to format {newest}; upgrade fnrl"
        )
    raise FnrlError(
        f"{path} is damaged: its checksum does not match; restore it from a copy, or if you "
        f"edited it on purpose, delete its {CHECKSUM!r} entry"
    )


def _without_secrets(record: dict[str, Any]) -> dict[str, Any]:
    if kwargs := (command := record.get("command") or {}).get("env_kwargs"):
        record = record | {"command": command | {"env_kwargs": withheld(kwargs)}}
    if others := record.get("other_terms"):
        record = record | {"other_terms": list(map(_without_secrets, others))}
    return record


def _checksum(record: dict[str, Any]) -> str:
    """Of its values, so that other spacing or line ends change nothing."""
    return f"{zlib.crc32(json.dumps(record, separators=(',', ':')).encode()):08x}"
