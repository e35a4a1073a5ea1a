import base64
import csv
from html.parser import HTMLParser

import numpy as np
import pytest

from fnrl import Run
from fnrl.core.errors import FnrlError
from tests.experiment.analysis.fake_run import FakeRun, group

NAMES = ["<script>", "=1+1", "../x", "@é\r=2"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    groups = [
        group(name, -np.arange(1.0, 6) - 10 * rank, point={"lr": lr}, env="-env")
        for rank, name in enumerate(NAMES[:3])
        for lr in (0.1, -1)
    ]
    failed = group(NAMES[3], [np.nan, -50], status={0: "diverged"}, env="-env")
    run = FakeRun(*groups, failed, dir=tmp_path_factory.mktemp("run")).with_rising_episodes()
    run.episode_table.loc[0, "return"] = -70
    return Run.report(run)


@pytest.mark.slow
def test_the_files_are_the_same_whatever_the_variants_are_called(report):
    run_dir = report.parent.parent
    written = {path.relative_to(run_dir).as_posix() for path in run_dir.rglob("*.*")}
    images = ["learning_curves", "final_scores", "performance_profiles", "sensitivity"]
    tables = ["learning_curves", "performance_profiles", "scores", "summary", "members"]
    assert written == {
        "report/index.html",
        "report/summary.tex",
        *(f"report/{name}.{kind}" for name in images for kind in ("png", "pdf", "svg")),
        *(f"report/{name}.csv" for name in [*tables, "comparisons"]),
    }


def test_the_page_holds_its_figures_and_needs_no_other_file(report):
    links = Page(report).links
    assert all(link.startswith("data:") for link in links)
    embedded = {base64.b64decode(link.split(",")[1]) for link in links}
    assert {path.read_bytes() for path in report.parent.glob("*.png")} <= embedded


def test_the_page_shows_names_as_text_beside_the_results(report):
    page = Page(report)
    assert "script" not in page.tags
    assert {*NAMES[:3], "A is better", "Too few seeds", "-13", "2.13.0", "0.99"} <= set(page.texts)
    assert any(text.startswith("1 diverged.") for text in page.texts)


def test_no_csv_cell_is_a_formula_and_negative_numbers_stay_numbers(report):
    for path in report.parent.glob("*.csv"):
        for cell in {cell for row in rows_of(path) for cell in row.values()}:
            if cell.startswith(("=", "+", "-", "@")):
                assert float(cell) < 0
    rows = rows_of(report.parent / "summary.csv")
    assert {row["variant"] for row in rows} == {"<script>", "'=1+1", "../x", "'@é\r=2"}
    assert [float(row["iqm"]) for row in rows] == [-3, -3, -13, -13, -23, -23, -60]
    assert rows_of(report.parent / "members.csv")[5]["settings.lr"] == "-1"


def test_the_csv_shows_how_a_diverged_member_was_counted(report):
    row = rows_of(report.parent / "scores.csv")[30]
    assert (row["status"], row["score"], row["counted_score"]) == ("diverged", "", "-70.0")


@pytest.mark.parametrize(
    ("score", "note"), [(None, "without a score yet"), (np.nan, "without a finite score")]
)
def test_a_run_without_usable_scores_still_gets_a_page(tmp_path, score, note):
    run = FakeRun(group("a", [score]), group("b", [score]))
    assert note in Run.report(run, tmp_path).read_text("utf-8")


@pytest.mark.slow
def test_a_multi_task_report_is_normalised_and_repeats_exactly(tmp_path):
    scores = [{"small": seed, "large": 1000 * seed} for seed in range(3)]
    run = FakeRun(group("a", scores)).with_rising_episodes()
    first, second = (Run.report(run, tmp_path / name) for name in "12")
    assert first.read_bytes() == second.read_bytes()
    profile = rows_of(first.parent / "performance_profiles.csv")
    assert {round(3 * float(row["share"]), 6) for row in profile} == {0, 1, 2, 3}


def test_a_report_needs_somewhere_to_go(tmp_path):
    run = FakeRun(group("a", [1]))
    with pytest.raises(FnrlError, match="no directory"):
        Run.report(run)
    (tmp_path / "file").touch()
    with pytest.raises(FnrlError, match="cannot write the report"):
        Run.report(run, tmp_path / "file")
