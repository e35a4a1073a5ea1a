"""A run with no `dir` lives in a temporary directory, which is kept if the run fails."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fnrl.core.errors import FnrlError
from fnrl.experiment.plan.allotment import host_memory
from fnrl.experiment.plan.planning import Plan
from fnrl.experiment.running.display import say
from fnrl.experiment.store.directory import Scratch
from fnrl.experiment.text import size_text

MOST_OF_ROOM = 0.25  # of the disk, and of the memory, since a temporary directory may be in that


@contextmanager
def kept_on_failure(scratch: Scratch | None, run: str = "") -> Iterator[None]:
    """If anything has been saved, the error says where. `run` is its subdirectory, if any."""
    try:
        yield
    except BaseException as error:
        if scratch and any(scratch.path.glob("**/checkpoint-*.safetensors")):
            scratch.keep()
            place, held = str(scratch.path), str(scratch.path / run)
            note = (
                f"No dir was given, so the training is kept in {place}, until you or the "
                f"system delete it: fnrl.load({held!r}) opens it, and the same call with "
                f"dir={place!r} resumes it"
            )
            if isinstance(error, FnrlError):
                error.args = (f"{error}. {note}",)
            else:
                error.add_note(note)
            if isinstance(error, SystemExit):  # Python prints no traceback for it
                say(note)
        raise


def has_room_to_resume(plan: Plan, directory: Path) -> bool:
    """Whether a temporary directory can take checkpoints with replay. If not, it warns."""
    needed = sum(plan.needs[index].disk for index, _ in plan.members())
    if needed <= MOST_OF_ROOM * min(shutil.disk_usage(directory).free, host_memory()):
        return True
    warnings.warn(
        f"checkpoints of {size_text(needed)} are too large for a temporary directory, so a worker "
        "that dies starts again from step 0, and a run that fails stores no replay; give a dir",
        RuntimeWarning,
        stacklevel=1,
    )
    return False
