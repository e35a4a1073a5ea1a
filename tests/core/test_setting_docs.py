import inspect
import pydoc
from dataclasses import dataclass, field

import cloudpickle
import pytest

import fnrl
from fnrl.core.setting_docs import ClassDoc, setting_docs
from fnrl.experiment.store.bytecode_hashes import code_hash
from fnrl.parts import mse, swept


def subclass():
    @dataclass(frozen=True, kw_only=True)
    class Mine(fnrl.PPO):
        """My idea.

        In detail.
        """

        clip: float = 0.3
        gamma: float = 0.5
        """How soon it forgets."""
        bonus: float = swept(0.1)
        """The weight of
the bonus."""  # fmt: skip
        bare: object = mse
        sizes: tuple = field(default_factory=lambda: (1, 2))
        needed: int
        """It has no default."""

    return Mine


def test_a_subclass_adds_settings_and_keeps_what_it_does_not_replace():
    docs = {doc.name: doc[1:] for doc in setting_docs(subclass())}
    inherited = {doc.name: doc.meaning for doc in setting_docs(fnrl.PPO)}

    assert inherited["clip"]
    assert docs["clip"] == ("0.3", True, inherited["clip"])
    assert docs["gamma"] == ("0.5", True, "How soon it forgets.")
    assert docs["bonus"] == ("0.1", True, "The weight of the bonus.")
    assert docs["bare"] == ("mse", False, "")
    assert docs["sizes"] == ("(1, 2)", False, "")
    assert docs["needed"] == ("", False, "It has no default.")


@pytest.mark.parametrize(
    "read",
    [
        lambda cls: cls.__doc__,
        lambda cls: cls(needed=1).__doc__,
        lambda cls: cloudpickle.loads(cloudpickle.dumps(cls)).__doc__,
        inspect.getdoc,
        pydoc.getdoc,  # which `help` prints
    ],
)
def test_the_docstring_goes_on_with_the_settings(read):
    text = read(subclass())

    assert text.startswith("My idea.\n\nIn detail.\n\nSettings")
    assert text.count("Settings, with") == 1
    assert "\n    bonus=0.1 (swept)\n        The weight of the bonus.\n    bare=mse\n" in text
    assert "\n    policy_loss=clipped_surrogate\n" in text


def test_a_class_that_is_sent_by_value_keeps_its_defaults():
    arrived = cloudpickle.loads(cloudpickle.dumps(subclass()(needed=1, bonus=2)))

    assert repr(arrived) == "Mine(bonus=2.0, needed=1)"


def test_a_class_without_source_or_docstring_still_has_its_defaults_and_inherited_meanings():
    body = {"__annotations__": {"bonus": float}, "bonus": swept(0.1)}
    cls = dataclass(frozen=True, kw_only=True, slots=True)(type("Typed", (fnrl.PPO,), body))

    assert pydoc.getdoc(cls).endswith("bonus=0.1 (swept)")
    assert all(str(doc).split("\n")[-1] in cls.__doc__ for doc in setting_docs(fnrl.PPO))


def test_making_a_class_and_an_algorithm_reads_no_source(monkeypatch):
    read = []
    monkeypatch.setattr(inspect, "getsource", lambda cls: read.append(cls) or "class A: pass")
    cls = subclass()
    cls(needed=1).replace(clip=0.1)
    assert not read

    assert "bonus=0.1" in cls.__doc__
    assert cls in read


def test_the_signature_has_the_settings_with_their_defaults():
    parameters = inspect.signature(fnrl.PPO).parameters

    assert {name: each.default for name, each in parameters.items()} == fnrl.PPO().settings()
    assert all(each.kind is each.KEYWORD_ONLY for each in parameters.values())


def test_the_listing_is_no_part_of_a_class_that_a_stored_run_knows(monkeypatch):
    listed = subclass()
    monkeypatch.setattr(ClassDoc, "attach", lambda _: None)
    plain = subclass()

    assert "bonus" not in plain.__doc__
    assert code_hash(listed) == code_hash(plain)
