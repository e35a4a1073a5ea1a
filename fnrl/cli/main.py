"""The `fnrl` command. Help and usage errors never wait for torch."""

import argparse
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fnrl.cli import (
    check,
    check_env,
    compare,
    evaluate,
    export,
    plot,
    profile,
    report,
    resume,
    train,
    tune,
)
from fnrl.cli.flags import flag
from fnrl.cli.loading import is_reference, loaded
from fnrl.cli.values import split_commas
from fnrl.core.clean_errors import with_clean_errors
from fnrl.core.errors import FnrlError, causes

# Each module has a docstring, `add_arguments(parser)` and `run(arguments) -> exit status`.
_MODULES = train, resume, tune, report, plot, compare, evaluate, export, profile, check, check_env
COMMANDS = {module.__name__.rpartition(".")[2].replace("_", "-"): module for module in _MODULES}
OF_ALL = Path(__file__).with_name("settings.txt")  # written with the manual, so it needs no torch


def main(argv: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            arguments = _parse(list(sys.argv[1:] if argv is None else argv))
            return with_clean_errors(_run)(arguments)
        except FnrlError as error:
            print(f"fnrl: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if "user_line" in vars(error):  # before the traceback, which is of their code alone
                print(f"fnrl: {vars(error)['user_line']}{error!r}", file=sys.stderr)
            raise


def _run(arguments: argparse.Namespace) -> int:
    try:
        return COMMANDS[arguments.command].run(arguments)
    except FnrlError as error:
        for name in filter(None, (vars(each).get("unknown_setting") for each in causes(error))):
            if (word := flag(name)) in arguments.flags:
                raise FnrlError(f"{name} is not a setting of the algorithm; write {word}") from None
        raise


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # or `--seed 42` would train 42 seeds

    def error(self, message: str) -> NoReturn:
        if self.prog in ("fnrl train", "fnrl tune") and message.startswith("unrecognized"):
            message += "; a setting is written lr=3e-4, and one chosen seed --seeds [42]"
        raise FnrlError(f"{message}; see `{self.prog} --help`")


def command_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """That of `fnrl`, and each command's."""
    parser = _Parser(
        prog="fnrl", description="Train many reinforcement-learning agents in one batched call."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(command=name, flags=set(command._option_string_actions))
    return parser, commands.choices


def _parse(words: list[str]) -> argparse.Namespace:
    parser, commands = command_parsers()
    for index in reversed(range(len(words))):
        for span in (slice(index, index + 1), slice(index, index + 2)):
            if "=".join(words[span]).lower() == train.INDUCTOR:
                words[span] = [train.INDUCTOR]
    if not words or words[0] not in COMMANDS:
        return parser.parse_args(words)
    command, others = commands[words[0]], [x for x in words if x not in ("-h", "--help")]
    if words[0] in ("train", "tune") and others != words:
        command.epilog = _settings_help(command.parse_known_intermixed_args(others[1:])[0].algo)
    return command.parse_intermixed_args(words[1:])  # only so may settings follow flags


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _settings_help(word: str | None) -> str:
    """The settings of the algorithms that `word` names, such as `ppo,my.py:spo`, or of all."""
    if not word or "=" in word:
        return OF_ALL.read_text("utf-8")
    from fnrl.experiment.plan.sweep import as_algorithm

    # A name such as td3-gsde is that of a preset.
    sources = (loaded(x) if is_reference(x) else x.partition("-")[0] for x in split_commas(word))
    return "\n\n".join(f"{algo!r}: {type(algo).__doc__}" for algo in map(as_algorithm, sources))
