import base64
import functools
import html
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, evaluate_offline, read_log
from sb3_coherent_lktd.improve import main
from sb3_coherent_lktd.offline import training
from sb3_coherent_lktd.tables import imitation, improvement
from sb3_coherent_lktd.tables.analysis import crossfit
from sb3_coherent_lktd.tables.report import Report, figure, groups_of
from sb3_coherent_lktd.tables.schema import Column
from studies import table_kinds

NASTY = "<script>$x_$&売上"
ROLES = ["--actions", "action", "--rewards", "profit", "--episode", "store", "--time", "day"]


@pytest.fixture(scope="module", autouse=True)
def _brief():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "MAX_UPDATES", 100)
        patch.setattr(imitation, "UPDATES", 100)
        yield


@pytest.fixture(scope="module")
def alternating(tmp_path_factory):
    """An offer adds 30, unless there was one the day before, when it takes 60. So the best policy alternates."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("improve")
    store, day = np.divmod(np.arange(600), 50)
    table = pd.DataFrame({"store": store, "day": day, NASTY: rng.integers(1963, 1967, 600), "action": rng.random(600) < 0.6})
    before = table.groupby("store")["action"].shift(fill_value=False)
    table["profit"] = rng.normal(100, 10, 600) + table["action"] * np.where(before, -60, 30)
    table.to_csv(folder / "log.csv", index=False)
    main([str(folder / "log.csv"), *ROLES, "--observations", NASTY, "--gamma", "0.8", "--out", str(folder)])
    return table, folder


def test_the_report_has_the_results_figures_and_keeps_text_as_text(alternating):
    page, result = (
        (alternating[1] / "report.html").read_text("utf-8"),
        json.loads((alternating[1] / "result.json").read_bytes()),
    )
    truth = 15 - (0.24 * 30 - 0.36 * 60)
    assert result["gain_is_shown"] and result["gain"]["lower"] - 3 < truth < result["gain"]["upper"] + 3
    assert [check["passed"] for check in result["checks"]] == [True] * 4 and result["allowed_for"]["earlier_rows"] == {
        "action": 1
    }
    assert f"It gains {figure(result['gain']['estimate'])} for each decision, in profit" in page and "last 2 rows" in page
    assert "<script" not in page and f"depends most on <b>{html.escape(NASTY)}</b>" in page
    pictures = [ElementTree.fromstring(base64.b64decode(text)) for text in re.findall(r'svg\+xml;base64,(.+?)"', page)]
    assert len(pictures) == 3 and {NASTY, "1963"} <= {text.strip() for text in pictures[1].itertext()}


def test_the_saved_policy_goes_by_each_episodes_recent_rows(alternating):
    model = CoherentDQN.load(alternating[1] / "policy.zip")
    recent = pd.DataFrame({"store": [*"abab"], "day": [8, 8, 7, 7], NASTY: 1964, "action": [None, None, True, False]})
    advice = model.predict_table(recent)
    assert advice["action"].tolist()[:2] == [False, True] and advice["action"].dtype == bool
    assert advice["supported"].tolist() == [True, True, False, False] and advice["as_logged"].tolist()[:2] == [False, True]
    assert model.predict_table(recent.assign(**{NASTY: [None, 1964, 1964, 1964]}))["supported"].tolist()[:2] == [False, True]
    with pytest.raises(ValueError, match=r"no column `action`.*each episode's recent rows"):
        model.predict_table(recent.drop(columns="action"))
    log = read_log(alternating[0], actions="action", rewards="profit", observations=NASTY, episode="store", time="day")
    gain = evaluate_offline(model, log, gamma=0.8, baseline=lambda rows: np.zeros(len(rows), bool)).gain
    assert gain.mean == pytest.approx(30 / (1 - 0.8**2), abs=15)


def test_the_policy_is_kept_if_the_report_fails(alternating, tmp_path, monkeypatch):
    class Result:
        model = CoherentDQN.load(alternating[1] / "policy.zip")

        def figures(self):
            raise OSError("No space left")

    monkeypatch.setattr("sb3_coherent_lktd.improve.improve", lambda *_: Result())
    with pytest.raises(SystemExit, match="No space left"):
        main([str(alternating[1] / "log.csv"), *ROLES, "--observations", NASTY, "--out", str(tmp_path)])
    assert CoherentDQN.load(tmp_path / "policy.zip").schema.lags == {"action": 1}


def test_after_a_failed_check_the_logs_controller_is_kept_and_the_report_says_why():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"heat": rng.normal(size=600), "spell": np.convolve(rng.normal(size=604), np.ones(5), "valid")})
    table["valve"] = 50 + 10 * table["heat"] + table["spell"] + rng.normal(0, 2, 600)
    table["cost"] = rng.normal(5, size=600) - table["spell"]
    log = read_log(table, actions="valve", costs="cost", observations="heat")
    result = improvement.improve(functools.partial(CoherentDDPG.from_transitions, gamma=0.5, seed=0), log, 0.5, 0, print)
    assert result.is_withheld and result.model.predict_table(table)["as_logged"].all() and not result.advice["as_logged"].all()
    report = Report(result)
    page = report.html("plant", "cost saved")
    assert "No gain is shown" in page and "results that came before them" in page and report.figures["gain"] is None
    heights = [bar.get_height() for bar in report.difference_picture().axes[0].patches]
    np.testing.assert_allclose(heights, result.rows["valve"].groupby(pd.qcut(result.rows["heat"], 8), observed=True).mean())


def test_the_critics_rewards_leave_out_the_stores_and_count_the_time():
    def adjusted(kind):
        known = kind(np.random.default_rng(0), 0, (10, 60))
        log = imitation.adjusted_log(crossfit.analyse(read_log(known.table, **known.roles), 0.95, 0))
        days = known.table.groupby("store")["day"].diff().mean()
        return (pd.Series(log.rewards).groupby(log.actions()[:, 0]).mean() / days).tolist()

    assert adjusted(table_kinds.big_stores) == pytest.approx([100, 100], abs=4)  # As logged they are 82 and 118.
    assert adjusted(table_kinds.long_jobs) == pytest.approx([100, 100], abs=2)  # A job pays 100 or 400.


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (range(1963, 1995), ["1963 to 1966", "1967 to 1970"]),
        (range(20240101, 20240133), ["20240101 to 20240104", "20240105 to 20240108"]),
        ([0] * 200 + [*range(1, 29)], ["0", "1 to 4"]),
        ([0.5, np.nan, 1.25], ["0.5", "1.25", " (empty)"]),
    ],
)
def test_groups_have_labels_that_can_be_read(values, labels):
    assert [*groups_of(pd.DataFrame({"x": values}), Column("x")).categories][: len(labels)] == labels


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--observations", "wether"], "The nearest is `weather`"),
        ([], "--observations weather sold"),
        (["--observations", "weather", "--blank", "profit"], "as in dose=0"),
        (["--observations", "weather", "--blank", "profit=0"], "has 38 decisions"),
    ],
)
def test_a_mistake_ends_with_its_cause(flags, message, tmp_path):
    table_kinds.filled_in_later(np.random.default_rng(0), 0, (2, 20)).table.to_csv(tmp_path / "log.csv")
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "log.csv"), *ROLES, *flags, "--out", str(tmp_path / "advice")])


def test_figures_have_three_digits():
    assert [figure(number) for number in (0, 0.012345, -26.84, 1234567)] == ["0", "0.0123", "−26.8", "1,230,000"]
