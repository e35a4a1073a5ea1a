from pathlib import Path

import pandas as pd
import pytest

import fnrl
from fnrl.experiment.analysis.task_names import Task, matched

CLEAN = (
    ",exp_name,env_name,seed,metric,env_step,value\n"
    "0,A,Hop-v4,0,avg_return,1.0,-2.5\n"
    "1,A,Hop-v4,0,avg_return,16666.0,1000.25\n"
    "2,A,Hop-v4,7,avg_return,16666.0,30\n"
)
ROWS = [
    ["A", "Hop-v4", "0", 1, -2.5],
    ["A", "Hop-v4", "0", 16666, 1000.25],
    ["A", "Hop-v4", "7", 16666, 30.0],
]


def rows_of(text, name="t.csv", **options):
    Path(name).write_text(text)
    return fnrl.load_curves(name, **options).table.to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Reward, by seed and step\n\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("env_step", "Total Timesteps").replace("value", "eval/mean_reward"),
        CLEAN.replace("exp_name", "Algorithm").replace("env_name", "task").replace("seed", "run"),
        CLEAN.replace("2,A,Hop", "2,a,HOP").replace(",7,", ",7.0,"),
        CLEAN + "3,A,Hop-v4,7,avg_success,16666,0.5\n4,A,Hop-v4,7,avg_return,20000,\n",
    ],
)
def test_a_table_is_read_however_its_columns_are_named(text):
    assert rows_of(text) == ROWS


def test_a_dataframe_is_read_as_its_file_is():
    assert rows_of(CLEAN) == ROWS
    frame = pd.read_csv("t.csv", index_col=0).set_index(["seed", "env_step"])
    assert fnrl.load_curves(frame).table.to_numpy().tolist() == ROWS


def test_options_name_the_columns_and_choose_the_rows():
    text = "frame,R,lr,who\n10,1,0.1,0\n10,2,3e-1,0\n20,3,0.3,0\n"
    options = {"columns": {"step": "Frame", "score": "R", "seed": "who"}, "where": {"LR": 0.3}}
    expected = [["hop", "hop", "0", 10, 2], ["hop", "hop", "0", 20, 3]]
    assert rows_of(text, "hop.csv", **options) == expected


def test_without_seeds_a_table_is_one_curve_or_the_seeds_of_one_step():
    assert [row[2] for row in rows_of("step,return\n10,1\n20,2")] == ["0", "0"]
    assert [row[2] for row in rows_of("step,return\n10,1\n10,2")] == ["0", "1"]


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "needs a header"),
        (CLEAN.replace("env_step", "frame"), {}, "no column of steps among .*'frame'.* step=NAME"),
        (CLEAN.replace("value", "train_return"), {}, "no column of scores"),
        ("step,return,reward\n1,2,3", {}, "score of t.csv may be 'return' or 'reward'"),
        ("step,return\n10,1\n10,2\n20,3", {}, "no column of seeds"),
        ("model,step,return\na,10,1\nb,10,2", {}, "no column of seeds"),
        (CLEAN + CLEAN.splitlines()[3], {}, "2 rows have one seed .*line 4 and t.csv, line 5"),
        (CLEAN.replace("avg_return", "avg_success"), {}, "'avg_success'; choose .* metric=NAME"),
        (CLEAN.replace(",30", ",nan"), {}, "line 4: 'nan' is not a finite"),
        (CLEAN.replace(",30", ","), {}, "line 4: this seed has no score"),
        (CLEAN.replace(",7,", ",mean,"), {}, "line 4: 'mean' is no seed"),
        (CLEAN.replace("2,A,Hop-v4", "2,A,"), {}, "line 4: '' is no env"),
        (CLEAN.replace("16666.0", "0.5"), {}, "line 3: '0.5' is no count of steps"),
        ("step;return\n16.666;1", {}, "'16.666' may be 16.666 or 16666"),
        (CLEAN, {"columns": {"steps": "env_step"}}, "did you mean 'step'"),
        (CLEAN, {"columns": {"step": "t"}}, "unknown column 't'"),
        (CLEAN, {"where": {"exp_name": "B"}}, "unknown exp_name 'B'"),
        (CLEAN, {"same_env": {"Run-v4": "x"}}, "unknown environment of a table 'Run-v4'"),
        (CLEAN, {"where": "A"}, "where must be a dict"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(text, options, cause):
    with pytest.raises(fnrl.FnrlError, match=cause):
        rows_of(text, **options)


@pytest.mark.parametrize(
    ("ours", "theirs", "found"),
    [
        ({"Hopper-v5": Task()}, ["hopper-hop", "Hopper-v2"], {"Hopper-v2": "Hopper-v5"}),
        ({"w": Task("envpool:WalkerRun-v1")}, ["walker-walk", "walker_run"], {"walker_run": "w"}),
        ({"Ant-v5": Task(), "Ant-v4": Task()}, ["ant-v4"], {"ant-v4": "Ant-v4"}),
        ({"Ant-v5": Task()}, ["Ant-v4", "Ant-v5"], {"Ant-v5": "Ant-v5"}),
    ],
)
def test_environments_match_by_name_and_then_by_stem(ours, theirs, found):
    assert matched(ours, theirs, {}, "t.csv") == found


def test_environments_that_fit_twice_need_a_word():
    ours, theirs = {"Ant-v5": Task()}, ["Ant-v2", "Ant-v4"]
    with pytest.raises(fnrl.FnrlError, match="several ways"):
        matched(ours, theirs, {}, "t.csv")
    assert matched(ours, theirs, {"Ant-v2": "ant-v5"}, "t.csv") == {"Ant-v2": "Ant-v5"}
