"""Cells as people write them and libraries hold them become the numbers of their clean form."""

import io
import pickle
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from tests.support import assert_same_bits
from torch_psdca.tables.columns import Columns
from torch_psdca.tables.targets import without_text

RANDOM = np.random.default_rng(0)
AMOUNTS = (RANDOM.normal(size=200) * 3000).round(2)
TIMES = pd.Series(pd.Timestamp("2020") + pd.to_timedelta(RANDOM.integers(10**6, size=200), "min"))
SWAPPED = str.maketrans(",.", ".,")


def frame(cells, dtype=None):
    return pd.DataFrame({"a": pd.Series(cells, dtype=dtype)})


def read(x, trained=None):
    """By a model that was `trained` on another table, and stored."""
    columns = Columns.of(x if trained is None else trained)
    return Columns.restored(columns.stored()).codes(x, "x")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-15, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "gap", ["?", " ? ", "", "-", "n/a", "#N/A", "#DIV/0!", "NULL", "k.A.", "not recorded"]
)
@pytest.mark.parametrize("gaps", [1, 150])
def test_a_gap_among_numbers_or_dates_is_a_missing_value(gap, gaps):
    for clean in (frame(AMOUNTS), frame(TIMES)):
        clean = pd.concat([clean, clean[:gaps].shift(gaps)], ignore_index=True)
        text = clean.assign(b=0).to_csv(index=False, na_rep=gap)
        assert_same(read(pd.read_csv(io.StringIO(text), keep_default_na=False)[["a"]]), read(clean))


@pytest.mark.parametrize(
    "spelt",
    [
        "{:,.2f}".format,
        " {:+.6e} ".format,
        "{} kg".format,
        lambda value: f"{value:,.2f}".translate(SWAPPED) + " €",
        lambda value: f"{value:,.2f}".replace(",", "\u202f").replace("-", "−"),
        lambda value: f"${value:,.2f}" if value > 0 else f"(${-value:,.2f})",
        lambda value: f"{100 * value:.0f}%",
        lambda value: Decimal(str(value)),
    ],
)
def test_numbers_in_any_spelling(spelt):
    written = frame([spelt(value) for value in AMOUNTS])
    assert_same(read(written), read(frame(AMOUNTS)))
    assert_same(read(frame(AMOUNTS), trained=written), read(frame(AMOUNTS)))


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%MZ",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "%B %d, %Y %H:%M",
    ],
)
def test_dates_in_any_spelling(pattern):
    written = frame(TIMES.dt.strftime(pattern))
    assert_same(read(written), read(frame(TIMES)))
    early = TIMES.dt.day <= 12  # Alone they are ambiguous, but training has shown the order.
    assert_same(read(written[early], trained=written), read(frame(TIMES[early])))


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["01/02/2020", "03/04/2020"], "'01/02/2020'.* day first"),
        (["1,234", "987"], "'1,234'.* decimal comma"),
        ([*map(str, AMOUNTS), "<5"], "'<5'"),
        ([*map(str, AMOUNTS), "5k"], "'5k'"),
        ([*map(str, range(20)), "2O"], "'2O'"),
        ([*map(str, AMOUNTS), "low", "high"], "'low'"),
        ([*TIMES.astype(str), "2021-02-30"], "'2021-02-30'"),
        ([*AMOUNTS, 10**400], "beyond any float"),
    ],
)
def test_what_is_ambiguous_is_named(cells, named):
    with pytest.raises(ValueError, match=f"column 'a' .*{named}"):
        read(frame(cells, object))


@pytest.mark.parametrize(
    "cells",
    [
        ["1.6 TDI", "2.0 TSI"],
        ["1.0", "1.5", "2.0T"],
        ["0", "1", "3+"],
        ["1", "2", "many"],
        ["1.2.3"],
    ],
)
def test_labels_that_look_like_numbers_stay_levels(cells):
    assert Columns.of(frame(cells * 5)).kinds == ("text",)


def test_another_unit_is_refused():
    with pytest.raises(ValueError, match="unit 'lb'"):
        read(frame(["3 lb"]), trained=frame(["1.5 kg", "2 kg"]))


def test_an_open_end_is_a_date_in_every_library():
    days = [date(2020, 1, 1), date(9999, 12, 31)]
    expected = torch.tensor([[1577836800], [253402214400]]).double()
    for x in (frame(days), frame(map(str, days)), pl.DataFrame({"a": days}), pa.table({"a": days})):
        assert_same(read(x), expected)


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_times_in_any_unit(unit):
    times = pl.from_pandas(frame(TIMES)).cast(pl.Datetime(unit))
    assert_same(read(times, trained=frame(TIMES)), read(frame(TIMES)))


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_local_time_is_the_same_input_with_and_without_its_zone(library, rows):
    plain = frame(TIMES.dt.normalize() + pd.Timedelta(hours=9))[:rows]
    zoned = frame(plain["a"].dt.tz_localize("Europe/Oslo"))
    elsewhere = frame(zoned["a"].dt.tz_convert("Asia/Tokyo"))
    for x, trained in [(plain, zoned), (zoned, plain), (zoned, zoned), (elsewhere, zoned)]:
        assert_same(read(library(x), trained=library(trained)), read(plain))
    assert_same(read(frame(zoned["a"].astype(str))), read(plain))
    assert_same(read(frame(plain["a"].dt.tz_localize("dateutil/Europe/Oslo"))), read(plain))


@pytest.mark.parametrize(
    "x",
    [
        frame(17 * 10**17 + np.arange(100)),
        frame([None, *range(17 * 10**17, 17 * 10**17 + 99)], "Int64"),
        frame([10**30 + number for number in range(100)], object),
        frame([str(10**19 + number) for number in range(100)]),
        frame([10**17 * far + near for far in range(50) for near in range(2)]),
        torch.arange(100)[:, None] + 17 * 10**17,
    ],
)
def test_long_integers_stay_distinct(x):
    assert len(read(x).nan_to_num(-1).unique()) == 100


@pytest.mark.parametrize(
    ("levels", "later"),
    [
        (["01", "02", "2A"], [1, 2]),
        (["01", "02", "2A"], [1.0, 2.0]),
        (["Oslo", "Köln"], [" OSLO\u00a0", "Ko\u0308ln"]),
        (["oslo", "Oslo"] * 2, ["oslo", "Oslo"]),
        (["a\ud800", "a?"], ["a\ud800", "a?"]),
    ],
)
def test_a_level_matches_exactly_or_else_in_another_form(levels, later):
    trained = frame(levels, object)
    assert len(read(trained).unique()) == len(set(levels))
    assert_same(read(frame(later, object), trained), read(trained)[:2])


def test_a_level_that_is_spelt_otherwise_just_once_is_that_level():
    assert_same(
        read(frame(["Oslo", "OSLO. ", "Oslo", "Lima"])), read(frame(["Oslo"] * 3 + ["Lima"]))
    )


def test_targets_are_read_as_cells_are():
    assert without_text(pd.Series(["18,5", "1.200,0"])).tolist() == [18.5, 1200]
    with pytest.raises(ValueError, match="y should hold numbers, but has 'many'"):
        without_text(pd.Series([*map(str, AMOUNTS), "many"]))


def test_a_categorical_of_digits_is_levels_in_every_library_and_container():
    digits = ["3", "7", "3", None]
    trained = frame([3, 7, 3, None], "category")
    expected = read(trained)
    assert (expected[:3] > 7).all()
    assert_same(read(pl.DataFrame({"a": digits}, {"a": pl.Categorical})), expected)
    assert_same(read(pa.table({"a": pa.array(digits).dictionary_encode()})), expected)
    numbers = torch.tensor([[3], [7], [3], [torch.nan]])
    for later in (numbers, numbers.numpy(), [[3], [7], [3], [None]], expected):
        assert_same(read(later, trained), expected)
    with pytest.raises(ValueError, match="float64"):
        read(expected.float(), trained)


def test_dicts_are_matched_by_name():
    trained = pd.DataFrame({"a": [1.0, 2.0], "b": ["x", None]})
    for later in ([{"b": "x", "a": 1}, {"a": 2}], {"b": ["x", None], "a": [1, 2]}):
        assert_same(read(later, trained), read(trained))
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        read([{"a": 1, "c": "x"}], trained)


@pytest.mark.parametrize("dtype", [float, object, "str"])
def test_an_empty_column_takes_words_later_and_is_decided_by_rows_to_train_on(dtype):
    empty, words = frame([None, None], dtype), frame(["x", "y"])
    assert read(words, trained=empty).isnan().all()
    assert Columns.of(empty).for_training_on(words) == Columns.of(words)


def test_a_row_is_read_as_it_is_among_many():
    x = frame(AMOUNTS).assign(
        day=TIMES,
        wait=TIMES - TIMES[0],
        month=TIMES.dt.to_period("M"),
        shop=pd.Categorical(np.arange(200) % 3),
        count=pd.array([None, *range(199)], "Int64"),
        known=AMOUNTS > 0,
    )
    for table in (x, pl.from_pandas(x.drop(columns="month").astype({"shop": str}))):
        assert_same(read(table[:2], trained=table), read(table)[:2])


def test_identifiers_and_caches_are_not_stored():
    x = pd.DataFrame({"id": [f"person {row}" for row in range(100)], "day": datetime(2020, 1, 1)})
    columns = Columns.of(x)
    before = pickle.dumps(columns)
    assert_same_bits(pickle.loads(before).codes(x, "x"), columns.codes(x, "x"))
    assert pickle.dumps(columns) == before
    assert b"person" not in before
