"""The manual's examples and the notebooks run. `make docs` checks the links."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fnrl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def name(path):
    return str(path.relative_to(ROOT))


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    assert set(fnrl.__all__) <= set(re.findall(r"^::: fnrl\.(\w+)$", text, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=name)
def test_examples_run_in_order(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_readme_shows_what_a_check_really_says():
    [text] = re.findall(r"^```pycon\n(.*?)^```", PAGES[0].read_text(), re.MULTILINE | re.DOTALL)
    session = doctest.DocTestParser().get_doctest(text, {}, "README", None, 0)
    assert doctest.DocTestRunner().run(session) == (0, 4)


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("path", NOTEBOOKS, ids=name)
def test_a_notebook_runs_at_a_reduced_size(path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("FNRL_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # with another backend, no figure is shown
    notebook = nbclient.execute(nbformat.read(path, as_version=4), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
