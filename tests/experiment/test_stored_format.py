import json
import shutil
from pathlib import Path

import pytest

import fnrl
from tests.fixtures.make_format_1 import EXPECTED, RUN, results, train


def test_a_run_of_format_1_still_gives_its_results():
    got = results(fnrl.load(RUN))

    for name, expected in json.loads(EXPECTED.read_text()).items():
        assert got[name] == pytest.approx(expected, rel=1e-4, abs=1e-6), name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this run began elsewhere")
def test_a_run_of_format_1_still_resumes():
    shutil.copytree(RUN, "run")

    run = train("run", steps=606)

    assert {(member.status, member.steps) for member in run.members} == {("finished", 606)}
    assert results(run)["returns"] == json.loads(EXPECTED.read_text())["returns"]


def test_a_stored_run_is_only_json_and_safetensors():
    assert {path.suffix for path in RUN.rglob("*") if path.is_file()} == {".json", ".safetensors"}


def test_loading_and_evaluating_import_nothing_that_a_run_names(monkeypatch):
    shutil.copytree(RUN, "run")
    Path("marker.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    stored = json.loads(Path("run/run.json").read_text())
    stored["environments"]["Pendulum-v1"][0][1]["source"] = "marker:Pendulum-v1"
    stored["command"] = {"algo": {"ppo": "marker.py:ppo"}, "env": {"x": "marker.py:Env"}}
    Path("run/run.json").write_text(json.dumps(stored))

    with pytest.raises(fnrl.FnrlError, match="pass it as env="):
        fnrl.load("run").evaluate()

    assert not Path("imported").exists()
