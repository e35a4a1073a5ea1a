"""The manual's tables of settings, and those of `fnrl train --help`, come from the fields.

`python -m tests.test_settings_manual` writes both anew.
"""

import textwrap
from dataclasses import is_dataclass
from inspect import get_annotations
from pathlib import Path

import pytest

from fnrl.algorithms.table import ALGORITHMS
from fnrl.cli.setting_help import OF_ALL
from fnrl.core.setting_docs import attribute_docstrings, setting_docs
from fnrl.optim.adam import BETA1, BETA2, EPSILON

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
COMMAND = "python -m tests.test_settings_manual"
MARK = f"<!-- `{COMMAND}` writes the rest of this page. -->\n"


def sections():
    """`{title: [(setting, {default: the other algorithms that have it})]}`, widest first.

    A section has the settings that the same algorithms share, each with its commonest default.
    """
    by_meaning = {}
    for cls in ALGORITHMS.values():
        for doc in setting_docs(cls):
            by_meaning.setdefault(doc._replace(default=""), {})[cls.__name__] = doc.default
    found = {}
    for doc, defaults in sorted(by_meaning.items(), key=lambda item: -len(item[1])):
        holders = {}
        for name, default in defaults.items():
            holders.setdefault(default, []).append(name)
        usual = max(holders, key=lambda default: len(holders[default]))
        del holders[usual]
        found.setdefault(title(list(defaults)), []).append((doc._replace(default=usual), holders))
    return found


def title(names):
    others = [cls.__name__ for cls in ALGORITHMS.values() if cls.__name__ not in names]
    if len(others) > 2:
        return ", ".join(names)
    return "Every algorithm" + (f" but {' and '.join(others)}" if others else "")


def page():
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for name, rows in sections().items():
        lines += [f"## {name}", "", "| Setting | Default | Swept | Meaning |", "|---|---|---|---|"]
        for doc, others in rows:
            defaults = [
                f"`{doc.default}`",
                *(f"`{x}` in {', '.join(n)}" for x, n in others.items()),
            ]
            meaning = doc.meaning.replace("|", r"\|").replace(" * ", r" \* ")
            cells = f"`{doc.name}`", "; ".join(defaults), "yes" * doc.swept, meaning
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def help_text():
    lines = ["settings, with their defaults (members of one shard may differ in a swept one):"]
    for name, rows in sections().items():
        lines += ["", f"  {name}:"]
        for doc, others in rows:
            defaults = "; ".join(f"{x} in {', '.join(names)}" for x, names in others.items())
            meaning = doc.meaning + (f" Other defaults: {defaults}." if others else "")
            lines.append(textwrap.indent(str(doc._replace(meaning=meaning)), "    "))
    return "\n".join([*lines, "", "`fnrl train ppo --help` lists only PPO's settings.", ""])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_built_in_setting_has_a_meaning_and_its_real_default(name):
    docs, algo = setting_docs(ALGORITHMS[name]), ALGORITHMS[name]()

    assert [doc.name for doc in docs] == list(algo.settings())
    lacking = [doc.name for doc in docs if not doc.meaning]
    assert not lacking, f"write a string on the line after each of {lacking}, then run: {COMMAND}"
    assert {doc.name for doc in docs if doc.swept} >= algo.swept_settings().keys()
    for doc, value in zip(docs, algo.settings().values(), strict=True):
        assert doc.default == (value.__name__ if callable(value) else repr(value))


def test_each_declaration_has_its_meaning_since_an_editor_inherits_none():
    bases = {base for cls in ALGORITHMS.values() for base in cls.__mro__ if is_dataclass(base)}
    bare = [
        f"{base.__name__}.{doc.name}"
        for base in bases
        for doc in setting_docs(base)
        if doc.name in get_annotations(base).keys() - attribute_docstrings(base).keys()
    ]
    assert not bare, f"repeat the meaning on the line after each of {bare}"


def test_the_written_defaults_of_adam_are_those_of_a_learner():
    algo = ALGORITHMS["ppo"]()
    assert (algo.adam_beta1, algo.adam_beta2, algo.adam_eps) == (BETA1, BETA2, EPSILON)


def test_the_manual_and_the_help_are_up_to_date():
    assert (PAGE.read_text(), OF_ALL.read_text()) == (page(), help_text()), f"run: {COMMAND}"


if __name__ == "__main__":
    PAGE.write_text(page())
    OF_ALL.write_text(help_text())
