import json

import pytest


def test_the_escape_script_makes_every_table_and_figure_and_repeats_no_run(script, tmp_path):
    printed = script("studies.escape", "--quick", "--out", "runs.jsonl", "--figures", "pictures")
    runs = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    assert len(runs) == 5 and printed.count("| Adam 1e-3 |") == 7
    assert f"{sum(runs[0]['mse']) / 4:.3f} ± nan (0.11) |" in printed
    assert f"| {sum(runs[0]['mse']) / 4:.3f} (0.11) |" in printed
    assert [path.stat().st_size > 10_000 for path in (tmp_path / "pictures").iterdir()] == [True] * 3
    assert script("studies.escape", "--quick", "--out", "runs.jsonl", "--no-figures") == printed
    assert len((tmp_path / "runs.jsonl").read_text().splitlines()) == 5
    with pytest.raises(SystemExit):
        script("studies.escape", "--quick")
