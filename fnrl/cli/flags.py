"""The flags that several commands have. Those of a run's options follow from `Options`."""

import argparse
from typing import Any

from fnrl.cli.values import parse_seeds, parse_steps, parse_value, split_commas
from fnrl.experiment.plan.options import WRITTEN, Options


def _by_environment(text: str) -> Any:
    """One name, or `ENV=NAME,ENV=NAME` as a dict."""
    if "=" not in text:
        return text
    return {env: name for env, _, name in (word.partition("=") for word in split_commas(text))}


# How a flag is read, by the types of its option. One that is not given is None.
_READING: dict[tuple[type, ...], dict[str, Any]] = {
    (str,): {},
    (str, dict): {"type": _by_environment, "metavar": "ID"},
    (int,): {"type": int, "metavar": "N"},
    (int, float): {"type": parse_value, "metavar": "N"},
    (int, float, dict): {"type": parse_steps, "metavar": "N"},
    (int, dict): {"type": parse_steps, "metavar": "N"},
    (list, str, dict): {"type": split_commas, "metavar": "KEY,KEY"},
    (list, str): {"type": split_commas, "metavar": "NAME,NAME"},
    (int, list, str): {"type": parse_seeds, "metavar": "N"},
    (bool,): {"action": "store_true", "default": None},
}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}  # if it is on by default


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_options(parser: argparse.ArgumentParser, *names: str, help: str = "") -> None:
    for name in names:
        written = WRITTEN[name]
        reading = _SWITCH if getattr(Options, name) is True else _READING[written.types]
        parser.add_argument(flag(name), help=help or written.help, **reading)


def add_resume_options(parser: argparse.ArgumentParser) -> None:
    """Those that `train` and `resume` share."""
    add_options(parser, *(name for name, written in WRITTEN.items() if written.on_resume))
    add_quiet(parser)


def add_quiet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def given_options(arguments: argparse.Namespace, *others: str) -> dict[str, Any]:
    """The options, and the `others`, as far as they were given."""
    values = {name: getattr(arguments, name, None) for name in (*WRITTEN, *others)}
    given = {name: value for name, value in values.items() if value is not None}
    return given | {"progress": not arguments.quiet}


def add_env_kwargs(parser: argparse.ArgumentParser, help: str = "for the environment") -> None:
    """The repeatable flag whose words `parse_keywords` reads."""
    parser.add_argument("--env-kwarg", action="append", default=[], metavar="KEY=VALUE", help=help)


def add_secrets(parser: argparse.ArgumentParser) -> None:
    add_env_kwargs(parser, "a secret among the run's env_kwargs, which it does not store")


def add_analysis_options(parser: argparse.ArgumentParser) -> None:
    """Those that `report` and `plot` share."""
    add = parser.add_argument
    add("dir", nargs="+", metavar="DIR", help="a run's directory, or several to read as one")
    add("--metric", default="return", help="a key of --log-info, in place of the return")
    add_normalize(parser)


def add_table_options(parser: argparse.ArgumentParser) -> None:
    """How to read tables of curves."""
    for name, metavar, help in (
        ("--column", "ROLE=NAME", "a table's column of step, score, seed, env or variant"),
        ("--where", "COLUMN=VALUE", "keep only these rows of a table"),
        ("--same-env", "THEIRS=OURS", "an environment of a table that is the same as one of ours"),
    ):
        parser.add_argument(name, action="append", default=[], metavar=metavar, help=help)


def add_normalize(parser: argparse.ArgumentParser) -> None:
    """The repeatable flag whose words `parse_normalize` reads."""
    add, reference = parser.add_argument, "reference scores for each environment, or minmax"
    add("--normalize", action="append", default=[], metavar="ENV=LOW,HIGH", help=reference)


def add_user_code(parser: argparse.ArgumentParser, *names: str) -> None:
    """Those of "algo" and "env" that a stored run may need again."""
    for name in names:
        parser.add_argument(flag(name), metavar="my.py:name", help="if the run used your own")
    add_secrets(parser)
    parser.add_argument(
        "--accept-edits", action="store_true", help="although that code has changed"
    )
    add_options(parser, "allow_flawed_env", help="play although the check finds a flaw")
    parser.add_argument("--task", help="of a multi-task run")
