"""The end of a command's `--help`: the settings of the algorithms that it names, or of all."""

from pathlib import Path

from fnrl.cli.loading import is_reference, loaded
from fnrl.cli.values import split_commas

OF_ALL = Path(__file__).with_name("settings.txt")  # written with the manual, so it needs no torch


def settings_help(word: str | None) -> str:
    """`word` is the command's first, such as `ppo,my.py:spo`."""
    if not word or "=" in word:
        return OF_ALL.read_text("utf-8")
    from fnrl.experiment.plan.sweep import as_algorithm

    # A name such as td3-gsde is that of a preset.
    sources = (loaded(x) if is_reference(x) else x.partition("-")[0] for x in split_commas(word))
    return "\n\n".join(f"{algo!r}: {type(algo).__doc__}" for algo in map(as_algorithm, sources))
