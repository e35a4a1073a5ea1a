"""Say whether an environment can train, resume exactly, compile and be trusted, and why not.

The exit status is 1 if it cannot train, or if training would refuse it.
"""

import argparse

from fnrl.cli.flags import add_env_kwargs, add_options
from fnrl.cli.loading import loaded
from fnrl.cli.values import parse_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id or my.py:name")
    add_env_kwargs(parser)
    add_options(parser, "max_envs")


def run(arguments: argparse.Namespace) -> int:
    from fnrl.experiment.tools.check_env import check_env

    found = check_env(
        loaded(arguments.env), parse_keywords(arguments.env_kwarg), arguments.max_envs
    )
    print(found)
    return 0 if found.train.ok else 1
