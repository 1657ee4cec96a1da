import html
import re

import numpy as np
import pandas as pd
import pytest

from examples.shop import shop_table
from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, read_log
from sb3_coherent_lktd.improve import main
from sb3_coherent_lktd.offline import improvement, training
from sb3_coherent_lktd.offline.report import Report, figure

NASTY = "<script>$x_$&"


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(training, "MAX_UPDATES", 500)


def test_the_command_shows_a_gain_and_keeps_text_as_text(tmp_path, capsys):
    table = shop_table(45, 60).replace("large", NASTY).rename(columns={"stock": NASTY})
    table.to_csv(tmp_path / "shop.csv", index=False)
    roles = ["--actions", "order", "--rewards", "profit", "--episode", "store", "--time", "day", "--gamma", "0.8"]
    roles += ["--observations", "place", NASTY]
    main([str(tmp_path / "shop.csv"), *roles, "--out", str(tmp_path / "advice")])
    page, gain = (
        (tmp_path / "advice/report.html").read_text("utf-8"),
        re.search(r"A gain is shown: \+(\S+)", capsys.readouterr().out),
    )
    assert f"It gains {gain[1]} for each decision, in profit" in page and page.count("data:image/png") == 3
    assert "<script" not in page and f"depends most on <b>{html.escape(NASTY)}</b>" in page
    assert CoherentDQN.load(tmp_path / "advice/policy.zip").predict_table(table)["order"].isin(table["order"]).all()


def test_where_actions_do_not_matter_the_logs_controller_is_kept():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"heat": rng.normal(size=600), "cost": rng.normal(5, size=600)})
    table["valve"] = 50 + 10 * table["heat"] + rng.normal(0, 3, 600)
    result = improvement.improve(
        CoherentDDPG, read_log(table, actions="valve", costs="cost", observations="heat"), 0.5, 0, print
    )
    assert result.is_withheld and result.model.predict_table(table)["as_logged"].all()
    report = Report(result)
    assert "No gain is shown" in report.html("plant", "cost saved")
    heights = [bar.get_height() for bar in report.difference_picture().axes[0].patches]
    np.testing.assert_allclose(heights, result.rows["valve"].groupby(pd.qcut(result.rows["heat"], 8), observed=True).mean())


def test_no_episode_is_both_learned_from_and_held_out():
    log = read_log(shop_table(12, 20), actions="order", rewards="profit", observations="stock", episode="store", time="day")
    first, second = improvement.split(log, 0)
    assert not {*first.episodes} & {*second.episodes} and (len(first), len(second)) == (8 * 19, 4 * 19)


def test_a_mistake_ends_with_one_line(tmp_path):
    shop_table(2, 5).to_csv(tmp_path / "shop.csv")
    with pytest.raises(SystemExit, match="The nearest is `order`"):
        main([str(tmp_path / "shop.csv"), "--actions", "oder", "--costs", "profit", "--out", str(tmp_path / "advice")])


def test_figures_have_three_digits():
    assert [figure(number) for number in (0, 0.012345, -26.84, 1234567)] == ["0", "0.0123", "−26.8", "1,230,000"]
