import csv
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from sb3_coherent_lktd.advise import main

DATA = Path(__file__).parents[1] / "data"
TODAY = pd.DataFrame(
    {
        "=id": ["010", "1234567890123456789", "-5"],
        "note": ["=1+1", "@né", ""],
        "place": "town",
        "stock": [2, 11, 7],
        "order": "",
    }
)


def advise(table, out, name="CoherentDQN-table"):
    main([str(DATA / f"{name}-format-3.zip"), str(table), "--out", str(out)])


@pytest.mark.parametrize("cls", [CoherentDQN, CoherentDDPG])
def test_the_advice_stands_beside_the_rows_and_no_text_is_a_formula(cls, tmp_path):
    TODAY.to_csv(tmp_path / "today.csv", index=False, sep=";")
    advise(tmp_path / "today.csv", tmp_path / "advice.csv", f"{cls.__name__}-table")
    rows = [*csv.reader((tmp_path / "advice.csv").read_text("utf-8-sig").splitlines())]
    assert [row[:2] for row in rows] == [["'=id", "note"], ["010", "'=1+1"], ["1234567890123456789", "'@né"], ["-5", ""]]
    expected = cls.load(DATA / f"{cls.__name__}-table-format-3.zip").predict_table(TODAY)
    written = pd.read_csv(tmp_path / "advice.csv").iloc[:, 5:]
    pd.testing.assert_frame_equal(written, expected.rename(columns={"order": "advised_order"}), check_dtype=False)


def test_a_workbook_keeps_text_as_text_and_numbers_as_numbers(tmp_path):
    TODAY.to_csv(tmp_path / "today.csv", index=False)
    advise(tmp_path / "today.csv", tmp_path / "first.xlsx")
    advise(tmp_path / "first.xlsx", tmp_path / "second.xlsx")
    rows = [*openpyxl.load_workbook(tmp_path / "second.xlsx").active.iter_rows()]
    assert [cell.value for cell in rows[1][:6]] == ["010", "=1+1", "town", 2, None, "small"]
    assert rows[2][0].value == "1234567890123456789" and all(cell.data_type != "f" for row in rows for cell in row)


@pytest.mark.parametrize(
    ("out", "name", "message"),
    [
        ("today.csv", "CoherentDQN-table", "another file than the table"),
        ("advice.pdf", "CoherentDQN-table", "a .csv or an .xlsx"),
        ("advice.csv", "CoherentDQN", "not a model that learned from a table"),
    ],
)
def test_a_mistake_ends_with_one_line_and_loses_nothing(out, name, message, tmp_path):
    (tmp_path / "today.csv").write_text(text := "place,stock\ntown,2\n")
    with pytest.raises(SystemExit, match=message):
        advise(tmp_path / "today.csv", tmp_path / out, name)
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
