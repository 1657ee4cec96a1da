"""Each kind of cell, as people write it."""

import tracemalloc
import unicodedata

import numpy as np
import pandas as pd
import pytest

from sb3_coherent_lktd import read_log


@pytest.fixture
def read(tmp_path):
    """Write some columns to a file, beside constant ones for the roles that they leave open, and read it."""

    def read(columns, sep=",", ending="", **roles):
        table = pd.DataFrame({"x": 0, "a": "go", "r": 1} | columns)
        (tmp_path / "log.csv").write_text(table.to_csv(sep=sep, index=False) + ending, "utf-8")
        return read_log(tmp_path / "log.csv", **{"observations": "x", "actions": "a", "rewards": "r"} | roles)

    return read


IN_ORDER = {
    "packed": ["30112024", "01122024", "02122024", "01012025"],
    "packed, by a spreadsheet": ["30112024", "1122024", "2122024", "1012025"],
    "month and year": ["11.2023", "12.2023", "01.2024", "03.2024"],
    "short year first": ["24-11-30", "24-12-01", "24-12-02", "25-01-01"],
    "year and month": ["2024.8", "2024.9", "2024.10", "2024.11"],
    "round and turn": ["1.8", "1.9", "1.10", "2.1"],
    "midnight": ["22:30", "23:30", "00:30", "01:30"],
    "zones": ["2024-11-03 01:00 EDT", "2024-11-03 01:30 EDT", "2024-11-03 01:00 EST", "2024-11-03 01:30 EST"],
    "repeated hour": ["2024-10-27 01:00", "2024-10-27 02:00", "2024-10-27 02:00", "2024-10-27 03:00"],
    "offsets": ["2024-10-27T02:30+02:00", "2024-10-27T02:00+01:00", "2024-10-27T02:30+01:00", "2024-10-27T03:00+01:00"],
    "month names": ["Nov-20", "Dec-20", "Jan-21", "Jan-22"],
    "weeks": ["2024-W48", "2024-W49", "2024-W52", "2025-W01"],
    "quarters": ["Q3 2021", "Q4 2021", "Q1 2022", "Q2 2022"],
    "labels": ["Week 1", "Week 2", "Week 9", "Week 10"],
    "new year": ["Week 51", "Week 52", "Week 1", "Week 2"],
    "French": ["nov. 2021", "déc. 2021", "janv. 2022", "févr. 2022"],
    "midnight left out": ["1/31/2024 22:00", "1/31/2024 23:00", "2/1/2024", "2/1/2024 1:00"],
    "nanoseconds": [str(1_700_000_000_000_000_000 + step) for step in range(4)],
}
#: The forms that have only one order
CLEAR = {"packed", "packed, by a spreadsheet", "month and year", "year and month", "offsets", "month names"}
CLEAR |= {"midnight left out", "nanoseconds"}


@pytest.mark.parametrize("form", IN_ORDER)
def test_rows_that_are_in_order_stay_so(form, read):
    log = read({"t": np.repeat(IN_ORDER[form], 2), "e": [*"ab"] * 4, "x": [0, 4, 1, 5, 2, 6, 3, 7]}, time="t", episode="e")
    assert log.observations()[:, 0].tolist() == [*range(8)]


@pytest.mark.parametrize("form", IN_ORDER)
@pytest.mark.parametrize("order", [[3, 2, 1, 0], [2, 0, 3, 1]], ids=["reversed", "shuffled"])
def test_other_rows_are_sorted_rightly_or_refused(form, order, read):
    columns = {"t": np.take(IN_ORDER[form], order), "x": order}
    if form not in CLEAR:
        with pytest.raises(ValueError, match="`t` in line"):
            read(columns, time="t")
    else:
        assert read(columns, time="t").observations()[:, 0].tolist() == [0, 1, 2, 3]


def test_a_count_that_starts_again_is_not_sorted(read):
    with pytest.raises(ValueError, match=r"`t` in line 4 is '0'.*starts again"):
        read({"t": [22, 23, 0, 1]}, time="t")


def test_steps_have_lengths_only_where_they_differ(read):
    days = read({"t": ["01/02/2024", "05/02/2024", "06/02/2024", "13/02/2024"]}, time="t").timeline
    assert days.unit == "day" and days.lengths[:3].tolist() == [4, 1, 7]
    months = read({"t": ["2024-01-01", "2024-02-01", "2024-03-01", "2024-04-01"]}, time="t").timeline
    assert months.lengths is None and months.ticks.tolist() == [0, 1, 2, 3]
    assert read({"t": IN_ORDER["zones"]}, time="t").timeline.lengths is None


@pytest.mark.parametrize("ids", [[f"123456789012345678{digit}" for digit in range(4)], ["1.1", "1.10", "01.1", "1.100"]])
def test_episodes_keep_their_names(ids, read):
    assert read({"e": np.repeat(ids, 3)}, ending="\n,,,\n", episode="e").episodes.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_ids_that_have_lost_digits_are_refused():
    table = pd.DataFrame({"e": [1234567890123456789.0] * 3, "x": 0, "a": 1, "r": 1})
    with pytest.raises(ValueError, match=r"`e` in row 0.*as text"):
        read_log(table, observations="x", actions="a", rewards="r", episode="e")


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (["010", "020", "100", "010"], ["010", "020", "100"]),
        ([True, False, True, True], [False, True]),
        (["37%", "40%", "37 %", "0"], [0, 37, 40]),
        (["yes", "Y", "no", "N", "yes", "no", "Yes"], ["no", "yes"]),
        (["None", "NA", "-", "None"], ["-", "NA", "None"]),
    ],
)
def test_actions_come_back_as_the_table_has_them(written, values, read):
    schema = read({"a": written}).schema
    decoded = schema.decode_actions(np.arange(schema.action_space.n))["a"].tolist()
    assert decoded == values and [*map(type, decoded)] == [*map(type, values)]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (["$324.75", "(61.96)", "-$1,200.00", "$(5)"], [324.75, -61.96, -1200, -5]),
        (["3,25 €", "1.200,50 €", "5-", "−2"], [3.25, 1200.5, -5, -2]),
        (["₹1,23,456.50", "1e3", ".5", "+2"], [123456.5, 1000, 0.5, 2]),
        (["TRUE", "FALSE", "FALSE", "TRUE"], [1, 0, 0, 1]),
    ],
)
def test_amounts(written, values, read):
    assert read({"r": written}, last_row="ends").rewards.tolist() == values


def test_prices_are_one_feature(read):
    assert read({"x": ["$3.25", "$4", "$0.99"]}).observations()[:, 0] == pytest.approx([3.25, 4, 0.99])


def test_the_other_columns_settle_a_lone_separator(read):
    for other, expected in ("1,5", 2904), ("1.5", 2.904):
        log = read({"r": ["2.904", "12"], "x": other, "t": ["11.2024", "12.2024"]}, "\t", time="t", last_row="ends")
        assert log.rewards.tolist() == [expected, 12]


def test_a_missing_observation_is_a_state_of_its_own(read):
    log = read(
        {"x": ["1", "", "3", "n/a"], "flag": ["x", "", "", "x"], "notes": ["", "", "late", ""]}, observations=["x", "flag"]
    )
    assert log.observations().tolist() == [[1, 0, 0, 1], [2, 1, 1, 0], [3, 0, 1, 0], [2, 1, 0, 1]]


def test_the_user_says_what_an_empty_action_or_reward_means(read):
    columns = {"a": ["5", "", "", "10", "", ""], "r": ["", "3", "4", "", "2", "2"]}
    with pytest.raises(ValueError, match=r"`a` in line 3 is empty.*3 such cells.*--blank a=0"):
        read(columns)
    log = read(columns, blank={"a": 0, "r": 0})
    assert log.schema.decode_actions(log.actions())["a"].tolist() == [5, 0, 0, 10, 0]
    assert log.rewards.tolist() == [0, 3, 4, 0, 2]
    assert read(columns, blank={"a": 0, "r": None}).rows.tolist() == [1, 2, 4]


def test_one_missed_reward_costs_one_decision(read):
    with pytest.warns(UserWarning, match="`r` in line 3 is empty"):
        log = read({"x": range(5), "r": ["1", "", "2", "3", "2"]})
    arrays = log.arrays()
    assert arrays["next_observations"][:, 0].tolist() == [1, 3, 4] and arrays["truncations"].tolist() == [True, False, True]


@pytest.mark.parametrize(("running", "pay"), [([0, 0, 0], 461), ([-1, -3, -2], 461), ([1, 4, 9], 12)])
def test_pay_on_the_last_rows_is_not_dropped(running, pay, read):
    columns = {"e": np.repeat(range(10), 4), "r": [*running, pay] * 10}
    with pytest.raises(ValueError, match=f"add up to {10 * pay:,}. Do the episodes really end"):
        read(columns, episode="e")
    log = read(columns, episode="e", last_row="ends")
    assert log.rewards.sum() == 10 * (sum(running) + pay) and log.terminations.sum() == 10
    assert len(read(columns, episode="e", last_row="continues")) == 30


@pytest.mark.parametrize(("in_file", "asked"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_accent_is_found_in_either_form(in_file, asked, read):
    log = read({unicodedata.normalize(in_file, "café"): [1, 2]}, observations=unicodedata.normalize(asked, "café"))
    assert log.observations().tolist() == [[1], [2]]


def test_a_thousand_words_take_little_room_and_stay_apart():
    table = pd.DataFrame({"x": [f"word {number % 1000}" for number in range(20_000)], "a": 0, "r": 1})
    tracemalloc.start()
    log = read_log(table, observations="x", actions="a", rewards="r")
    observations, (_, peak) = log.arrays()["observations"], tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20e6  # A flag for each word would take 240 MB.
    assert log.schema.decode_observations(observations[:1000])["x"].tolist() == table["x"][:1000].tolist()
