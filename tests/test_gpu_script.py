"""How `scripts/gpu` runs its steps and reports them. The steps here are small programs."""

import json

import psutil

from bench.gpu import __main__ as script
from bench.gpu import report
from bench.gpu.steps import Step

PROGRAMS = {
    "fails": "print('FAILED test_it - why'); raise SystemExit(1)",
    "hangs": "import subprocess, time; child = subprocess.Popen(['sleep', '60'])\n"
    'print(\'{"fnrl": {"rate": 1, "start_up": %d}}\' % child.pid); time.sleep(60)',
    "times": 'print(\'{"fnrl": {"rate": 12345, "start_up": 7.2}}\')',
}


def test_a_step_that_fails_or_hangs_hides_no_later_one(tmp_path, monkeypatch):
    for name, program in PROGRAMS.items():
        (tmp_path / f"{name}.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(script, "STEP_SECONDS", script.GRACE_SECONDS + 2)
    (path := tmp_path / "gpu.json").write_text('{"cuda": {}}')

    passed = script.run_steps({name: Step("it", [[name]]) for name in PROGRAMS}, "cpu", path)

    results = json.loads(path.read_text())
    fails, hangs, times = results["cpu"].values()
    assert not passed and "cuda" in results
    assert (fails["verdict"], fails["failures"]) == ("failed", ["FAILED test_it"])
    assert (hangs["verdict"], times["verdict"]) == ("ran out of time", "passed")
    child = hangs["fnrl"]["start_up"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert "12,345" not in report.table({"cpu": results["cpu"]})
    assert "| 12,345 | 7 |" in report.table({"cuda": results["cpu"]})


def test_the_table_in_the_docs_is_that_of_the_saved_results():
    assert report.table(json.loads(report.RESULTS.read_text())) in report.PAGE.read_text()
