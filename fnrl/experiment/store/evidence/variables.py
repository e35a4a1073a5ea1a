"""The environment variables that the user's code names."""

import os
import re
from collections.abc import Collection

from fnrl.core.secrets import is_secret
from fnrl.experiment.store.evidence.first_values import first_entries

READERS = {"environ", "getenv", "expandvars"}
# These say where a job runs, and differ between harmless reruns.
_OF_THE_JOB = re.compile(
    r"SLURM_(?!ARRAY_TASK_ID$|PROCID$).*|(PBS|LSB)_JOBID|JOB_ID|HOSTNAME|HOME|USER|LOGNAME|PWD"
    r"|(PYTHON|LD_LIBRARY_)?PATH|TMP(DIR)?|TEMP|DISPLAY|TERM|CUDA_VISIBLE_DEVICES|\w+_NUM_THREADS"
    r"|MUJOCO_GL|SDL_\w+|WANDB_\w+|_"
)


def variables_named(texts: Collection[str]) -> dict[str, str]:
    """In full, after a `$`, or by a beginning such as that of `f"GAME_{name}"`."""
    names = {*texts, *(n for text in texts if "$" in text for n in re.findall(r"\$\{?(\w+)", text))}
    starts = tuple(text for text in texts if len(text) > 2 and text.endswith("_"))
    return {
        name: value
        for name, value in sorted(first_entries(os.environ).items())
        if (name in names or name.startswith(starts))
        and not (_OF_THE_JOB.fullmatch(name) or is_secret(name, value))
    }
