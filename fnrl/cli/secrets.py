"""The secrets of `env_kwargs`, which a command that opens a stored run is given again."""

from collections.abc import Iterable
from typing import Any

from fnrl.cli.config import Config
from fnrl.cli.values import parse_keywords
from fnrl.core.errors import FnrlError
from fnrl.core.secrets import is_secret, withheld


def given_secrets(words: Iterable[str]) -> dict[str, Any]:
    """By path, from the words of `--env-kwarg`."""
    secrets = parse_keywords(words)
    for path, value in secrets.items():
        name = path.rpartition(".")[2]
        if not (name.isdigit() or is_secret(name, "") or is_secret(name, value)):
            raise FnrlError(
                f"{path} is no secret, and a run keeps its other env_kwargs; leave it out"
            )
    return secrets


def with_secrets(command: Config, words: Iterable[str]) -> Config:
    """A stored command line, made whole."""
    from fnrl.experiment.plan import rebuilding

    kwargs = withheld(command.get("env_kwargs", {}))
    return command | {"env_kwargs": rebuilding.with_secrets(kwargs, given_secrets(words))}
