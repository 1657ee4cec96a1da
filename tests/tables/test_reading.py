import decimal
import io

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from examples.shop import shop_table
from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, evaluate_offline, read_log
from tests.helpers import saved

CLEAN = """batch,stamp,grade,heat,valve,profit,done
b,2024-01-13,None,1200.5,shut,3.25,no
a,2024-01-02,NA,-2,open,1,no
a,2024-01-01,None,1,shut,-1000.5,no
b,2024-01-14,NA,4,open,5,yes
a,2024-01-13,NA,3,,,
"""
ROLES = {"actions": "valve", "rewards": "profit", "episode": "batch", "time": "stamp", "terminations": "done"}
ROLES["observations"] = ["grade", "heat"]
SHOP = {"actions": "order", "rewards": "profit", "observations": ["place", "stock"], "episode": "store", "time": "day"}


def read(text, folder, encoding="utf-8", **roles):
    (folder / "log.csv").write_bytes(text.encode(encoding))
    return read_log(folder / "log.csv", **ROLES | roles)


def frame():
    return pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)


def assert_is_the_log(log):
    expected = {
        "observations": [[0, 1, 1], [1, 0, -2], [0, 1, 1200.5], [1, 0, 4]],
        "actions": [[1], [0], [1], [0]],
        "rewards": [-1000.5, 1, 3.25, 5],
        "next_observations": [[1, 0, -2], [1, 0, 3], [1, 0, 4], [1, 0, 4]],
        "terminations": [False, False, False, True],
        "truncations": [False, True, False, False],
    }
    assert {key: column.tolist() for key, column in log.arrays().items()} == expected


SAVED = {
    "clean": CLEAN,
    "Excel": "\ufeff" + CLEAN.replace("\n", ",,\r\n") + ",,,,,,,,\r\n",
    "semicolons": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Plant 3, January\n\n" + CLEAN.replace("\na", "\n\na"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("-1000.5", '"−1,000.5"'),
    "index": "".join(f"{index - 1 if index else ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    "day first": CLEAN.replace("2024-01-", "").replace(",N", "/01/2024,N"),
    "month first": CLEAN.replace("2024-01-", "1/").replace(",N", "/24 3:05 PM,N"),
    "capitals": CLEAN.replace("valve,profit", "Valve,PROFIT"),
    "spellings": CLEAN.replace("open,5", "Open.,5").replace("shut,3", " SHUT,3"),
    "currency": CLEAN.replace("3.25", "$3.25").replace("-1000.5", '"($1,000.50)"').replace("-2", "-$2"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "flags": CLEAN.replace("no\n", "FALSE\n").replace("yes", "TRUE"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_is_the_clean_one(form, tmp_path):
    assert_is_the_log(read(SAVED[form], tmp_path))


def test_dataframes_and_parquet(tmp_path):
    frame().astype({"stamp": "datetime64[ns]", "grade": "category"}).to_parquet(tmp_path / "log.parquet")
    for table in frame(), frame().set_index(["batch", "stamp"]), frame().convert_dtypes(), tmp_path / "log.parquet":
        assert_is_the_log(read_log(table, **ROLES))


@pytest.mark.parametrize(
    ("text", "roles", "message"),
    [
        (CLEAN, {"rewards": "Profits"}, "no column `Profits`. The nearest is `profit`"),
        (CLEAN.replace("3.25", "lots"), {}, "`profit` in line 2 is 'lots'"),
        ("Title\n" + CLEAN.replace("2024-01-02", ""), {}, "`stamp` in line 4 is empty"),
        (CLEAN.replace("None,1200", '"two\nmore\nlines",1200').replace("-2", "x"), {}, "`heat` in line 5 is 'x'"),
        (CLEAN.replace("3.25", "$3.25").replace(",5,", ",€5,"), {}, "`profit` in line 5.*written with"),
        (CLEAN.replace("1200.5", "40%"), {}, "`heat` in line 3.*written with %"),
        (CLEAN.replace("None,1,", '"None,1,'), {}, "no table"),
        (CLEAN.replace("-2", "2 kW"), {}, "`heat` in line 3 is '2 kW'"),
        (CLEAN.replace("-2", "inf"), {}, "`heat` in line 3"),
        (CLEAN.replace("1200.5", '"1,200"').replace(".", ""), {}, "`heat` in line 2.*decimals"),
        (CLEAN.replace(".", "").replace(",", ";").replace("12005", "1.200"), {}, "`heat` in line 2.*decimals"),
        (CLEAN.replace("yes", "maybe"), {}, "`done` in line 5"),
        (CLEAN.replace("01-02", "01-01"), {}, "`stamp` in line 4.*only one"),
        (
            CLEAN.replace("2024-01-1", "01/0")
            .replace("2024-01-0", "02/0")
            .replace(",N", "/2024,N")
            .replace("02/02", "03/01")
            .replace("02/01", "02/05"),
            {},
            "which is the day",
        ),
        (CLEAN, {"time": ["stamp", "batch"]}, "`time` must be one column"),
        (CLEAN, {"last_row": "yes"}, "`last_row` must be 'ends' or 'continues'"),
        (CLEAN, {"blank": {"hat": 0}}, "no column `hat`. The nearest is `heat`"),
        (CLEAN.replace("grade", "heat"), {}, "two columns named `heat`"),
        (CLEAN.replace("yes", "yes,7"), {}, "one cell for each column"),
        (CLEAN, {"observations": ["heat", "profit"]}, "`profit` is among the `rewards` and"),
        (CLEAN, {"rewards": None}, "`costs`"),
        (CLEAN, {"episode": ["batch", "stamp"], "terminations": None}, "name `terminations`"),
        (CLEAN.splitlines()[0], {}, "no rows"),
        ("", {}, "no table"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(text, roles, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(text, tmp_path, **roles)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_each_of_excels_encodings_is_read(encoding, tmp_path):
    log = read(CLEAN.replace("shut", "zu für 5€").replace("heat", "°C"), tmp_path, encoding, observations=["grade", "°C"])
    assert_is_the_log(log)
    assert log.schema.actions[0].values == ["open", "zu für 5€"]


def test_a_workbook_and_a_compressed_file_are_read(tmp_path):
    typed = frame().assign(stamp=lambda table: pd.to_datetime(table["stamp"]), profit=[3.25, 1, -1000.5, 5, None])
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        pd.DataFrame({"About": ["Plant 3"]}).to_excel(book, sheet_name="cover")
        typed.to_excel(book, sheet_name="log", startrow=2)
        typed.replace({"heat": {4: "hot"}}).rename(columns={"heat": "warmth"}).to_excel(book, sheet_name="bad", startrow=2)
    frame().to_csv(tmp_path / "log.csv.gz")
    for name in "log.xlsx", "log.csv.gz":
        assert_is_the_log(read_log(tmp_path / name, **ROLES))
    with pytest.raises(ValueError, match="`warmth` in row 7 is 'hot'"):
        read_log(tmp_path / "log.xlsx", **ROLES | {"observations": "warmth"})
    for name in "log.xlsx", "log.csv.gz":
        (tmp_path / name).write_text(CLEAN)
        with pytest.raises(ValueError, match="is damaged"):
            read_log(tmp_path / name, **ROLES)


def test_parquet_with_lists_decimals_and_partitions(tmp_path):
    table = frame().assign(tags=[[1, 2]] * 5, heat=[decimal.Decimal(f"{heat:.3f}") for heat in frame()["heat"]])
    table.to_parquet(tmp_path / "log.parquet")
    table.assign(stamp=[13, 10, 9, 14, 13]).to_parquet(tmp_path / "parts", partition_cols=["stamp"])
    table.to_parquet(tmp_path / "days.parquet", partition_cols=["stamp"])
    for name in "log.parquet", "parts", "days.parquet":
        assert_is_the_log(read_log(tmp_path / name, **ROLES))
    with pytest.raises(ValueError, match="`tags` holds lists"):
        read_log(tmp_path / "log.parquet", **ROLES | {"observations": "tags"})


def test_observations_have_to_be_named_and_no_counter_is_offered():
    table = shop_table(2, 15).assign(row=range(30), ticket=[f"T-{number}" for number in range(30)], **{"sold out": 0})
    with pytest.raises(ValueError, match="Name the `observations`") as caught:
        read_log(table, **SHOP | {"observations": None})
    assert "observations=['place', 'stock', 'sold out']\n  --observations place stock 'sold out'\n" in str(caught.value)
    assert read_log(table, **SHOP).schema.observation_space.shape == (3,)


def test_the_kind_of_action_follows_from_its_columns():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": 0, "cost": 2, "word": rng.choice([*"ab"], 200), "few": rng.choice([0, 4, 8], 200)})
    table["many"] = np.linspace(10, 20, 200)

    def log(*actions):
        return read_log(table, actions=actions, costs="cost", observations="x")

    assert log("few").schema.action_space == spaces.Discrete(3) and (log("few").rewards == -2).all()
    assert log("word", "few").schema.action_space == spaces.MultiDiscrete([2, 3])
    assert log("many", "few").schema.action_space == spaces.Dict(many=spaces.Box(10, 20, (1,)), few=spaces.Discrete(3))
    assert CoherentDDPG.from_transitions(log("few")).action_space == spaces.Box(0, 8, (1,))
    for actions, cls in (["many"], CoherentDDPG), (["word", "few"], CoherentDQN), (["word", "many"], CoherentDDPG):
        advice = cls.from_transitions(log(*actions)).learn_offline(3).predict_table(table)
        assert all(table[name].min() <= advice[name][0] <= table[name].max() for name in actions)


@pytest.fixture(scope="module")
def shop():
    log = read_log(table := shop_table(30, 60), **SHOP)
    return table, log, CoherentDQN.load(saved(CoherentDQN.from_transitions(log, gamma=0.8, seed=0).learn_offline(700)))


def test_a_loaded_model_answers_for_rows_in_their_own_words(shop, tmp_path):
    today = pd.DataFrame({"note": "x", "stock": [0, 18, 900], "place": ["town", "village", "town"]}, index=[7, 8, 9])
    advice, model = shop[2].predict_table(today), shop[2]
    assert [*advice] == ["order", "value", "lower", "upper", "supported", "as_logged"] and [*advice.index] == [7, 8, 9]
    assert advice["order"][7] in ("medium", "large") and advice["order"][8] == "none"
    assert [*advice["supported"]] == [True, True, False] and [*advice["as_logged"]][:2] == [False, True]
    np.testing.assert_allclose(advice["value"], model.predict_q(today).mean[range(3), model.predict(today)[0]], rtol=1e-5)
    today.to_csv(tmp_path / "today.csv", sep=";")
    pd.testing.assert_frame_equal(model.predict_table(tmp_path / "today.csv"), advice.reset_index(drop=True))
    assert model.predict_table(today[:0]).shape == (0, 6)
    with pytest.raises(ValueError, match=r"`place` in row 8 is 'vilage'.*'village'"):
        model.predict_table(today.replace("village", "vilage"))


def test_another_table_is_read_by_the_models_columns(shop):
    table, _, model = shop
    towns = table[table["place"] == "town"]
    first, second = (evaluate_offline(model, read_log(part, **SHOP), gamma=0.8) for part in (towns, towns.iloc[:, ::-1]))
    assert first.mean == second.mean


def test_a_function_takes_rows_and_gives_words(shop):
    gain = evaluate_offline(
        shop[2], shop[1], gamma=0.8, baseline=lambda rows: np.where(rows["stock"] < 8, "small", "none")
    ).gain
    assert gain.lower > 0
