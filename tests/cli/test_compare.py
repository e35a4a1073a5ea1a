import os
import re
from pathlib import Path

import pytest

import fnrl
from fnrl.cli import table_files
from fnrl.cli.main import main
from tests.experiment.runs import train

pytestmark = pytest.mark.filterwarnings("ignore:.*seeds")
CLEAN = "env,seed,score\nHop,0,1.5\nHop,1,-2\nRun,0,1e3\n"


def read_scores(path):
    [file] = table_files.read_files([str(path)])
    return table_files.read_scores(*file)


def written(text, name="a.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n,,\r\n\r\n"),
        ',Score, ENV\n0,1.5, "Hop"\n1,-2 ,HOP\n2,1000,Run',
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Final scores, by env;;\n;;\nenv;seed;score\nHop;0;1,5\nHop;1;-2\nRun;0;1.000,0",
        'env,score,\nHop,1.5,\nHop,\N{MINUS SIGN}2,\nenv,score\nRun,"1,000",',
        CLEAN.replace(",", "\t").replace(".", ",").encode("utf-16"),
    ],
)
def test_a_file_is_read_however_it_was_saved(text):
    assert read_scores(written(text)) == {"Hop": [1.5, -2.0], "Run": [1000.0]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a header"),
        ("env;score\nHop;12\nHop;1.234", "line 3: '1.234' may be 1.234 or 1234"),
        ('env,score\nHop,"1,234"', "line 2: '1,234' may be 1234 or 1.234"),
        ("env;score\nHop;1,5\nHop;2.5", "line 2 has a decimal comma, but .*line 3"),
        ("env,score\nHop,1\nTotal,1", "line 3: 'Total' is no environment"),
        (CLEAN + "Hop,mean,0", "line 5: 'mean' is not a seed"),
        ("variant,env,score\na,Hop,1\nb,Hop,2", "line 3: variant 'b' follows 'a'"),
        ("env,score\nBär,1".encode("cp1252"), "save it as CSV in UTF-8"),
        ("env,score,score\nHop,1,2", "one score column"),
        ("env,score\n", "no rows"),
        (CLEAN.replace("1.5", "1,5"), "line 2: .*decimals with a point"),
        (CLEAN.replace("Run", ""), "line 4: a row needs an env"),
        (CLEAN.replace("-2", "nan"), "line 3: 'nan' is not a finite"),
        (CLEAN.replace("-2", ""), "line 3: '' is not a finite"),
        (CLEAN + "hop,1,7", "line 5: seed 1 on Hop repeats a.csv, line 3"),
    ],
)
def test_a_doubtful_file_is_refused_by_its_line(text, cause):
    with pytest.raises(fnrl.FnrlError, match=cause):
        read_scores(written(text))


def test_excels_decimal_comma_is_no_mark_for_thousands():
    assert read_scores(written("env;seed;score\nHopper;0;1000,5\nHopper;1;1,234")) == {
        "Hopper": [1000.5, 1.234]
    }


def test_the_command_prints_what_the_function_gives(capsys):
    written(CLEAN)
    written("env,score\nrun,400\nhop,3\nhop,0", "b.csv")
    assert main(["compare", "a.csv", "b.csv", "--normalize", "minmax"]) == 0
    ours, theirs = {"Hop": [1.5, -2], "Run": [1000]}, {"Hop": [3, 0], "Run": [400]}
    expected = fnrl.compare_scores(ours, theirs, names=("a.csv", "b.csv"), normalize="minmax")
    assert capsys.readouterr().out == f"{expected}\n"
    assert main(["compare", "a.csv", "absent.csv"]) == 2


@pytest.mark.slow
def test_a_reports_scores_are_read():
    run = train(env="CartPole-v1", seeds=3, dir="run")
    found = read_scores(run.report().with_name("scores.csv"))
    assert found == {"CartPole-v1": pytest.approx(run.scores()["score"].tolist())}


def test_steps_in_one_file_of_final_scores_change_nothing_and_a_pipe_is_read(capsys):
    written("env,seed,steps,score\nHop,0,100,1\nHop,1,40,3")
    source, sink = os.pipe()
    os.write(sink, CLEAN.encode())
    os.close(sink)
    with os.fdopen(source):
        assert main(["compare", "a.csv", f"/dev/fd/{source}", "--env", "Hop"]) == 0
    assert re.search(r"difference +2.25", capsys.readouterr().out)
