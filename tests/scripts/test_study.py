"""Reading a study, and the report from records."""

from pathlib import Path

import numpy as np
import pytest
from comparison import records, report
from comparison.reading import StudyError
from comparison.study import load
from rliable import metrics

STUDY = """\
environments:
  CartPole-v1: {steps: 2e1, scale: [0, 100]}
seeds: 1-3
eval_freq: 10
arms:
  stock:
    algo: dqn
    params:
      learning_rate: 1e-3
  ours:
    algo: lktd_dqn
    config: lktd_dqn_tuned.yml
    on:
      CartPole-v1:
        params:
          population: None
"""


def write(folder, text=STUDY, encoding="utf-8"):
    (folder / "study.yml").write_bytes(text.encode(encoding))
    return folder / "study.yml"


def test_a_run_has_the_zoos_entry_with_the_studys_changes(tmp_path):
    runs = load(write(tmp_path)).runs
    assert [(run.arm, run.seed) for run in runs[:3]] == [("stock", 1), ("ours", 1), ("stock", 2)] and len(runs) == 6
    assert [runs[0].hyperparams[key] for key in ("learning_rate", "n_timesteps", "train_freq")] == [1e-3, 20, 256]
    assert runs[1].hyperparams["population"] is None


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r\n", "utf-8-sig"),
        ("", "", "utf-16"),
        ("1-3", "[1, '2', 3]", "utf-8"),
        ("1-3", "1, 2..3", "utf-8"),
        ("o: dqn", "o: DQN", "utf-8"),
    ],
)
def test_a_file_as_users_save_it_gives_the_same_runs(tmp_path, old, new, encoding):
    clean = load(write(tmp_path), build_models=False)
    assert load(write(tmp_path, STUDY.replace(old, new), encoding), build_models=False) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seed:", "line 3, `seed`: it is unknown. Did you mean `seeds`"),
        ("1-3", "[1, 1]", "line 3, `seeds`: .*each once"),
        ("1-3", "3-1", "line 3, `seeds`: .*rising"),
        ("eval_freq: 10", "eval_freq: 50", "line 6, `stock`: .*Lower `eval_freq`"),
        ("eval_freq: 10", "focus: our", "line 4, `focus`: .*Did you mean `ours`"),
        ("eval_freq: 10", "baseline: stok", "line 4, `baseline`: .*Did you mean `stock`"),
        (", scale: [0, 100]}", "}\nbaseline: stock", "line 3, `baseline`: .*CartPole-v1 has none"),
        ("eval_freq: 10", "gym_packages: no_such.py", "line 4, `gym_packages`: `no_such.py` cannot be imported"),
        ("CartPole-v1: {", "Cartpole-v1: {", "line 2, `Cartpole-v1`: .*Did you mean `CartPole-v1`"),
        ("[0, 100]", "[100, 0]", "line 2, `scale`"),
        ("  ours:", "  stock:", "line 10, `stock`: it comes twice"),
        ("    algo: dqn\n", "", "line 7, `algo`: it is missing"),
        ("algo: dqn", "algo: dqm", "line 7, `algo`: .*Did you mean `dqn`"),
        ("algo: dqn", "algo: sac", "line 6, `stock`: sac cannot be built on CartPole-v1"),
        ("learning_rate", "learning_rat", "line 9, `learning_rat`: dqn cannot be built"),
        ("lktd_dqn_tuned.yml", "mine.yml", "line 12, `config`: .*No such file"),
        ("config: lktd_dqn_tuned.yml", "entry: Pong", "line 12, `entry`: .*no entry for Pong"),
        ("      CartPole-v1:\n", "      Acrobot-v1:\n", "line 14, `Acrobot-v1`: it is unknown"),
        ("None", "-1", "line 16, `population`: .*must be a whole number"),
        ("seeds: 1-3", "seeds: [1", "cannot be read"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(StudyError, match=message):
        load(write(tmp_path, STUDY.replace(old, new)))


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("studies/*.yml")), ids=lambda path: path.stem)
def test_the_studies_that_ship_can_be_read(path, monkeypatch):
    monkeypatch.chdir(path.parents[1])
    assert len(load(path, build_models=False).seeds) >= 5


def test_some_arms_alone_have_the_runs_that_they_have_in_the_whole_study(tmp_path):
    whole = load(write(tmp_path), build_models=False)
    part = whole.only(["stock"])
    assert (part.arms, part.focus, part.runs) == (["stock"], "stock", whole.runs[::2])
    assert whole.only(["ours", "stock"]) == whole
    with pytest.raises(ValueError, match=r"no arm `our`\. Did you mean `ours`"):
        whole.only(["our"])


def finished(*evaluation):
    return {"status": "finished", "steps": [10, 20], "evaluation": evaluation, "training": [None, 1], "continuity_cost": None}


def store(folder, study, results):
    for run, result in zip(study.runs, results, strict=False):
        records.write(folder / "study.jsonl", folder / "logs", run, result, {"output.txt": b""})
    return records.read(folder / "study.jsonl", study)


def test_a_cut_line_and_changed_settings_do_not_count(tmp_path):
    study, path = load(write(tmp_path), False), tmp_path / "study.jsonl"
    store(tmp_path, study, [finished(1, 2)] * 3)
    path.write_bytes(path.read_bytes()[:-5])
    records.write(path, tmp_path / "logs", study.runs[3], finished(1, 2), {})
    assert [record is not None for _, record in records.read(path, study)] == [True, True, False, True, False, False]
    changed = load(write(tmp_path, STUDY.replace("1e-3", "2e-3")), False)
    assert [record is not None for _, record in records.read(path, changed)] == [False, True, False, True, False, False]


def test_a_failed_run_counts_as_the_lowest_score_and_an_unfinished_seed_is_left_out_of_all_arms(tmp_path):
    study = load(write(tmp_path), False)
    results = [finished(10, 30), finished(50, 70), finished(-4, 24), {"status": "failed", "error": "x"}, finished(99, 99)]
    seeds, curves = report.gather(study, store(tmp_path, study, results))
    assert seeds == [1, 2] and curves["ours", "CartPole-v1"].evaluation.tolist() == [[50, 70], [-4, -4]]
    lines = report.tables(study, curves).splitlines()
    assert lines[2:4] == [
        "| CartPole-v1 | stock | 15 (10 to 20) | 10 | 27 | 27 | 0 |",
        "| CartPole-v1 | ours | 28 (-4 to 60) | -4 | 33 | 33 | 1 |",
    ]
    assert lines[-2] == "| stock | 0.15 (0.10 to 0.20) | 0.50 (0.00 to 1.00) |"


def test_a_baseline_sets_the_unit_of_the_gains(tmp_path):
    study = load(write(tmp_path, STUDY.replace("[0, 100]", "[10, 100]") + "baseline: stock\n"), False)
    curves = report.gather(study, store(tmp_path, study, [finished(20, 40), finished(30, 50)] * 3))[1]
    lines = report.tables(study, curves).splitlines()
    assert lines[3].endswith("| 1.50 (1.50 to 1.50) |") and lines[-1].startswith("| ours | 1.50 ")
    assert study.only(["ours"]).baseline is None


def test_an_arm_can_take_the_entry_of_another_algorithm_in_the_zoo(tmp_path):
    stock, ours, *_ = load(write(tmp_path, STUDY.replace("lktd_dqn_tuned.yml", "dqn.yml")), False).runs
    assert ours.hyperparams | {"learning_rate": 1e-3} == stock.hyperparams | {"population": None}


def test_the_probability_of_improvement_is_rliables():
    first, second = np.random.randint(4, size=(2, 7, 3))
    assert report._improvement(first, second) == pytest.approx(metrics.probability_of_improvement(first, second))


def test_an_arms_name_stays_text_in_paths_tables_and_pictures(tmp_path, script):
    path = write(tmp_path, STUDY.replace("  stock:", "  '../$\\x{$ | <b>':"))
    store(tmp_path, load(path, False), [finished(1, 2)] * 2)
    assert r"| ../\$\\x{\$ \| \<b\> |" in script("compare", path, "--report", "--results", tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["logs", "study.jsonl", "study.md", "study.png", "study.yml"]
    assert len(list(tmp_path.glob("logs/*/dqn/CartPole-v1_1/output.txt"))) == 1
