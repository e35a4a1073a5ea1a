from io import StringIO

import numpy as np
import pandas as pd
import pytest

import fnrl

CLEAN = pd.DataFrame({"Hopper": 1000.0 + 10 * np.arange(10), "Walker": 2000.5 + np.arange(10)})
LONG = CLEAN.rename_axis("seed").reset_index().melt("seed", var_name="env", value_name="score")


def compared(table, **how):
    return fnrl.compare_scores(CLEAN - 7, table, **how)


def saved(table, **how):
    return pd.read_csv(StringIO(table.to_csv(**how)))


@pytest.mark.parametrize(
    "table",
    [
        saved(CLEAN),
        saved(saved(CLEAN).rename(columns={"Unnamed: 0": "Run"})),
        saved(saved(CLEAN)),
        CLEAN.reset_index().reset_index(),
        CLEAN.assign(seed=range(40, 50)),
        CLEAN.assign(Seed=range(10)).to_dict("list"),
        CLEAN.assign(seed=range(10)).set_index("seed"),
        CLEAN.rename(columns={"Hopper": " HOPPER"}),
        CLEAN.assign(seed=range(10), **{"Unnamed: 3": np.nan}).reindex(range(12)),
        saved(LONG),
        LONG.rename(columns=str.title),
    ],
)
def test_a_table_as_it_was_saved_gives_the_clean_tables_result(table):
    result = compared(table)
    assert result == compared(CLEAN.to_numpy(), envs=list(CLEAN))
    assert result.iqm_b.value == pytest.approx((1070 * 5 + 2002.5 * 5) / 10)


def test_envs_picks_the_columns_of_scores():
    result = compared(CLEAN.assign(steps=1e6, note="x"), envs=["Hopper"])
    assert (result.envs, result.iqm_b.value) == (("Hopper",), 1045)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (saved(CLEAN.T), "'Unnamed: 0' of b holds no row numbers"),
        (saved(pd.concat([CLEAN, CLEAN.agg(["mean"])])), "holds no row numbers"),
        (CLEAN.assign(seed=[*range(9), "mean"]), "'mean' is not a seed"),
        (pd.concat([CLEAN, CLEAN.agg(["mean"])]), "a row named 'mean'"),
        (CLEAN.assign(Average=CLEAN.mean(axis=1)), "'Average' of b is no environment"),
        (CLEAN.assign(seed=[0, 1] * 5), "a seed twice"),
        (pd.concat([LONG, LONG]), "row 20 of b: seed 0 on Hopper repeats row 0"),
        (CLEAN.assign(hopper=1), "two columns named"),
        (saved(CLEAN, decimal=",", index=False), "'1000,0'.*sep and decimal"),
        (CLEAN.assign(Hopper=[np.nan, *range(9)]), "nan among its scores on Hopper"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(table, cause):
    with pytest.raises(fnrl.FnrlError, match=cause):
        compared(table)


@pytest.mark.parametrize("name", ["seed_number", "Seed #", "run_index", "Run No.", "rep", "#"])
def test_a_column_that_numbers_the_runs_is_no_environment(name):
    assert compared(CLEAN.assign(**{name: range(10)})).iqm_b == compared(CLEAN).iqm_b


@pytest.mark.parametrize("table", [CLEAN.assign(steps=1e5), CLEAN.assign(score=1.0)])
def test_a_column_that_may_be_no_environment_is_refused(table):
    with pytest.raises(fnrl.FnrlError, match="or pass envs"):
        compared(table)
