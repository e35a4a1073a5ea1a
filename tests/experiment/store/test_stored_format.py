import json
import shutil
import zipfile
from pathlib import Path

import pytest

import fnrl
from fnrl.cli.main import main
from tests.fixtures import every_algorithm, format_2, format_3, later_paths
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


def stored_and_expected(name):
    archive, expected = every_algorithm.files(format=1)
    with zipfile.ZipFile(archive) as runs:
        runs.extractall(members=[path for path in runs.namelist() if path.startswith(name + "/")])
    return json.loads(expected.read_text())[name]


def assert_gives(name, run, expected, tolerance):
    got = every_algorithm.results(name, run)
    for part, values in expected.items():
        assert got[part] == pytest.approx(values, rel=tolerance, abs=tolerance), part


@pytest.mark.filterwarnings("error:algo is not the one")
@pytest.mark.parametrize("name", every_algorithm.RUNS)
def test_every_algorithm_of_format_1_still_gives_its_results(name):
    expected = stored_and_expected(name)

    assert_gives(name, fnrl.load(name), expected["read"], 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this run began elsewhere")
@pytest.mark.parametrize("name", every_algorithm.RUNS)
def test_every_algorithm_of_format_1_resumes_to_what_it_gave_then(name):
    expected = stored_and_expected(name)

    run = every_algorithm.train(name, name, every_algorithm.RESUMED_STEPS)

    assert_gives(name, run, expected["resumed"], 2e-4)  # CPUs differ in the order of their sums


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this run began elsewhere")
@pytest.mark.parametrize("name", later_paths.RUNS)
def test_mujoco_and_image_runs_of_format_1_resume_as_they_began(name, capsys):
    with zipfile.ZipFile(later_paths.ARCHIVE) as runs:
        runs.extractall()

    run = later_paths.train(name, name, later_paths.RESUMED_STEPS)

    expected = json.loads(later_paths.EXPECTED.read_text())[name]
    assert later_paths.results(run) == pytest.approx(expected, rel=2e-4, abs=2e-4)
    [[[_, stored]]] = json.loads(Path(name, "run.json").read_text())["environments"].values()
    assert (stored["stepping"], stored["images"]) == ("gymnasium", [])
    assert ("bridge: the run began there" in capsys.readouterr().err) == (name == "mujoco")


def unpacked(fixture, name):
    with zipfile.ZipFile(fixture.ARCHIVE) as runs:
        runs.extractall()
    return json.loads(fixture.EXPECTED.read_text())[name]


def assert_as_stored(fixture, name, way, tolerance):
    expected = unpacked(fixture, name)[way]
    run = fnrl.load(name) if way == "read" else fixture.train(name, name, fixture.RESUMED_STEPS)
    for part, values in format_2.results(run).items():
        assert values == pytest.approx(expected[part], rel=tolerance, abs=tolerance), part


@pytest.mark.filterwarnings("ignore:this run began elsewhere")
@pytest.mark.parametrize("name", format_2.RUNS)
@pytest.mark.parametrize("way", ["read", pytest.param("resumed", marks=pytest.mark.slow)])
def test_runs_of_format_2_still_give_their_results(name, way):
    # Format 2 drew a critic subset from another stream, which moves what the critics learn.
    tolerance = 2e-2 if (name, way) == ("ensemble", "resumed") else 2e-4
    assert_as_stored(format_2, name, way, tolerance)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this run began elsewhere")
def test_a_study_of_format_2_still_opens():
    expected = unpacked(format_2, "study")
    assert format_2.tune("study", trials=3).trials["score"].tolist() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:this run began elsewhere", "ignore:.*bfloat16")
@pytest.mark.parametrize("name", format_3.RUNS)
@pytest.mark.parametrize("way", ["read", pytest.param("resumed", marks=pytest.mark.slow)])
def test_runs_of_format_3_still_give_their_results(name, way):
    # Where rounding differs, Adam moves XQC's first shift by whole steps.
    tolerance = 5e-2 if (name, way) == ("xqc", "resumed") else 2e-4
    assert_as_stored(format_3, name, way, tolerance)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:this run began elsewhere")
def test_a_study_and_a_command_of_format_3_still_resume():
    expected = unpacked(format_3, "study")
    assert format_3.tune("study").trials["score"].tolist() == pytest.approx(expected)
    assert main(["resume", "command", "--steps", str(format_3.RESUMED_STEPS)]) == 0
    assert [member.steps for member in fnrl.load("command").members] == [format_3.RESUMED_STEPS]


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
