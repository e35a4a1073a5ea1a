"""`run.plot`, the report's files for a paper, and what a notebook shows."""

import re
import shutil
import subprocess
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy.stats import trim_mean

import fnrl
from fnrl.cli.main import main
from fnrl.experiment.analysis.latex import escaped, latex_table
from fnrl.experiment.analysis.plots import KINDS
from tests.experiment.runs import PPO, train
from tests.experiment.test_kept import Telling

NASTY = r"[a]_$x^2$ <b>&\input{z}% --"
BOUNDS = {"near": (-20, 0), "far": (-40, 0)}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    variants, envs = (
        {"a": PPO, NASTY: PPO.replace(clip=0.5)},
        {"near": Telling, "far": partial(Telling)},
    )
    how = {"grid": {"lr": [0.001, 0.1]}, "eval_every": 16, "log_info": ["last.far"], "seeds": 5}
    return train(
        variants, envs, steps={"near": 32, "far": 64}, dir=tmp_path_factory.mktemp("r"), **how
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_draws_at_the_width_that_is_asked(run, kind):
    figure = run.plot(kind, width=3.25)
    assert figure.get_figwidth() == 3.25 and all(axes.lines for axes in figure.axes)


def test_panels_are_in_the_order_of_the_runs_environments(run):
    for kind in ("curves", "scores"):
        assert [axes.get_title("left") for axes in run.plot(kind).axes] == ["near", "far"]


def test_a_curve_of_a_metric_is_its_iqm_at_the_steps_that_logged_it(run):
    axes = Figure().add_subplot()
    assert run.plot(metric="eval_return", env="far", variants="a", ax=axes) is axes.figure
    rows = run.dataframe().query("variant == 'a' and env == 'far' and lr == 0.1")
    expected = rows.groupby("step")["eval_return"].agg(trim_mean, 0.25)
    np.testing.assert_allclose(axes.lines[1].get_xydata(), expected.reset_index(), rtol=1e-6)
    assert len(axes.lines) == len(axes.get_legend().texts) == 2


def test_the_aggregate_and_its_curve_pool_normalised_environments(run):
    def pooled(rows, column):
        rows = rows.query("variant == 'a' and lr == 0.001")
        return trim_mean(1 + rows[column] / rows["env"].map({"near": 20, "far": 40}), 0.25)

    mark = run.plot("aggregate", normalize=BOUNDS).axes[0].lines[0]
    assert mark.get_xdata()[0] == pytest.approx(pooled(run.scores(), "score"))
    axes = run.plot("aggregate_curve", metric="eval_return", normalize=BOUNDS).axes[0]
    last = pooled(run.dataframe().groupby("member").last(), "eval_return")
    assert axes.lines[0].get_xydata()[[0, -1], 0].tolist() == pytest.approx([0.5, 1], abs=0.021)
    assert axes.lines[0].get_ydata()[-1] == pytest.approx(last)
    assert axes.get_xlabel() == "share of training"


def test_scores_can_be_of_logged_info(run):
    rows = run.scores().query("variant == 'a' and lr == 0.001 and env == 'near'")
    axes = run.plot("scores", metric="last.far", env="near").axes[0]
    assert axes.collections[0].get_offsets()[:, 0].tolist() == rows["last.far"].tolist()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"kind": "curve"}, "did you mean 'curves'"),
        ({"metric": "value_los"}, "did you mean 'value_loss'"),
        ({"kind": "scores", "metric": "value_loss"}, "unknown metric"),
        ({"env": "nea"}, "did you mean 'near'"),
        ({"variants": ["b"]}, "unknown variant"),
        ({"normalize": BOUNDS}, "applies only to"),
        ({"kind": "aggregate", "normalize": {"near": (0, 1)}}, "two numbers.*'far'"),
        ({"ax": Figure().add_subplot()}, "one for each of"),
        ({"width": 0}, "from 2 to 40 inches"),
    ],
)
def test_a_bad_plot_is_refused(run, how, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        run.plot(**how)


@pytest.mark.slow
def test_the_report_has_figures_and_a_table_for_a_paper(run):
    bounds = [
        word
        for env, (low, high) in BOUNDS.items()
        for word in ("--normalize", f"{env}={low},{high}")
    ]
    assert main(["report", str(run.dir), "--out", "out", "--curve", "entropy", *bounds]) == 0
    page = Path("out/index.html").read_text()
    assert "near from -20 to 0" in page and "<b>&" not in page
    assert re.findall(r"<h3>(\S+) <small>", page) == [
        "entropy",
        "eval_return",
        "eval_last.far",
        "last.far",
    ]
    for name in (path.stem for path in Path("out").glob("*.png")):
        assert 'width="234pt"' in Path(f"out/{name}.svg").read_text()
        assert b"/Type3" not in Path(f"out/{name}.pdf").read_bytes()
    table = Path("out/summary.tex").read_text()
    assert escaped(NASTY) in table and "Aggregate, normalised" in table
    assert main(["plot", str(run.dir), "--kind", "Profiles", "--out", "a.pdf"]) == 0
    assert Path("a.pdf").read_bytes().startswith(b"%PDF")


def test_latex_keeps_names_as_text():
    assert escaped(r"a_b & 5% \x{y}") == r"a\_b \& 5\% \textbackslash{}x\{y\}"
    cells = [fnrl.Estimate(-1.5, -2, 1e-7), fnrl.Estimate(3, np.nan, np.nan), None]
    row = r"{[}r{]} & $-1.5$ {\scriptsize $[-2, 1 \times 10^{-7}]$} & $3$ & -- \\"
    assert row in latex_table("", "abc", {"[r]": cells}).splitlines()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_typesets_every_printable_character():
    names = [NASTY, "*", *("".join(map(chr, range(n, n + 19))) for n in range(32, 127, 19))]
    table = latex_table("", [NASTY], {name: [fnrl.Estimate(1, 0, 2e9)] for name in names})
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("a.tex").write_text(f"{start}\n{table}\\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], capture_output=True, check=False)
    assert done.returncode == 0, done.stdout


def test_a_notebook_gets_tables_with_names_as_text(run):
    with pytest.warns(UserWarning, match="Too few seeds"):
        comparison = run.compare("a", NASTY)
    for page in (run._repr_html_(), comparison._repr_html_()):
        assert "<table>" in page and "&lt;b&gt;&amp;" in page and "<b>&" not in page
    assert run.plot("scores")._repr_png_().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore:Too few seeds")
def test_scores_from_elsewhere_compare_as_a_runs_do(run):
    rows = (
        run.scores()
        .query("lr == 0.1")
        .pivot(index=["variant", "seed"], columns="env", values="score")
    )
    a, b = (rows.loc[name, ["near", "far"]] for name in ("a", NASTY))
    ours = run.compare("a", NASTY, at={"lr": 0.1}, normalize=BOUNDS)
    for sides, how in [((a, b), {}), ((a.to_numpy(), b.to_dict("list")), {"envs": list(a)})]:
        theirs = fnrl.compare_scores(*sides, normalize=BOUNDS, **how)
        assert (theirs.difference, theirs.envs) == (ours.difference, ours.envs)
    assert fnrl.compare_scores(range(10, 20), range(5), names=("x", "y")).winner == "x"


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ([[1, 2]], "the same environments"),
        ([1, np.nan], "nan among"),
        (["x"], "must be numbers"),
        ([], "must be"),
    ],
)
def test_bad_scores_are_refused(b, message):
    with pytest.raises(fnrl.FnrlError, match=message):
        fnrl.compare_scores([1, 2], b)


@pytest.mark.parametrize("name", ["実験", "\N{CUNEIFORM SIGN A}"])
def test_no_character_of_a_name_is_drawn_as_a_box(name):
    """Each comes from a font that has it, or is spelt out with a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = train({name: PPO}).plot("scores")
        figure.savefig("a.png")

    messages, texts = [str(w.message) for w in caught], [t.get_text() for t in figure.findobj(Text)]
    assert not any("Glyph" in message for message in messages)
    assert any("U+" in text for text in texts) == any("no installed font" in m for m in messages)
    assert any(name in text or "U+" in text for text in texts)
