"""Reading a study, and the report from records."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from rliable import metrics

from sb3_coherent_lktd.compare import entries, pair, picture, records, report
from sb3_coherent_lktd.compare.reading import StudyError
from sb3_coherent_lktd.compare.study import load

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
        ("1-3", "1:3", "utf-8"),
        ("1-3", "[01, 2:3]", "utf-8"),
        ("eval_freq: 10", "eval_freq: 010", "utf-8"),
        ("config: ", "config: hyperparams/", "utf-8"),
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
        ("algo: dqn", "algo: dqn\n    without: [gama]", "line 8, `without`: .*Did you mean `gamma`"),
        ("learning_rate: 1e-3", "gamma: 0,9", "line 9, `gamma`: .*'0,9'"),
        ("learning_rate: 1e-3", "batch_size: 2.5", "line 9, `batch_size`: .*whole number"),
        ("learning_rate: 1e-3", "n_timesteps: 50", "line 9, `n_timesteps`: .*Give one"),
        ("seeds: 1-3", "seeds: [1", "cannot be read"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(StudyError, match=message):
        load(write(tmp_path, STUDY.replace(old, new)))


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("studies/*.yml")), ids=lambda path: path.stem)
def test_the_studies_that_ship_can_be_read(path, monkeypatch):
    monkeypatch.chdir(path.parents[1])
    costly = {"minatar": 3, "coherent_ddpg": 2, "coherent_ddpg_held_back": 3}
    fewest = costly.get(path.stem, 5)  # The docs give their seeds.
    assert len(load(path, build_models=False).seeds) >= fewest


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
        "| CartPole-v1 | stock | 15 | 10 | 27 | 27 | 0 |",
        "| CartPole-v1 | ours | 28 | -4 | 33 | 33 | 1 |",
    ]
    assert lines[-2] == "| stock | 0.15 | 0.50 |"


def test_a_baseline_sets_the_unit_of_the_gains(tmp_path):
    study = load(write(tmp_path, STUDY.replace("[0, 100]", "[10, 100]") + "baseline: stock\n"), False)
    curves = report.gather(study, store(tmp_path, study, [finished(20, 40), finished(30, 50)] * 3))[1]
    assert report.summary(study, curves).endswith("| CartPole-v1 | 30 | 40 | 1.50 |")
    assert report.tables(study, curves).endswith("| ours | 1.50 |  |")
    assert study.only(["ours"]).baseline is None


def test_an_arm_can_take_the_entry_of_another_algorithm_in_the_zoo(tmp_path):
    stock, ours, *_ = load(write(tmp_path, STUDY.replace("lktd_dqn_tuned.yml", "dqn.yml")), False).runs
    assert ours.hyperparams | {"learning_rate": 1e-3} == stock.hyperparams | {"population": None}


def test_five_seeds_get_intervals_and_one_arm_no_empty_column(tmp_path):
    study = load(write(tmp_path, STUDY.replace("1-3", "1-5")), False).only(["stock"])
    curves = report.gather(study, store(tmp_path, study, [finished(-17930, -17930 + 20 * i) for i in range(5)]))[1]
    assert re.search(r"\| -17,910 \(-17,92\d to -17,89\d\) \|$", report.summary(study, curves))
    assert "Probability" not in report.tables(study, curves) and "|  |" not in report.tables(study, curves)


def test_a_figure_has_the_same_interval_in_each_table(tmp_path):
    study = load(write(tmp_path, STUDY.replace("1-3", "1-6")), False)
    curves = report.gather(study, store(tmp_path, study, [finished(i**1.5, i**2.5) for i in range(12)]))[1]
    both = report.summary(study, curves).splitlines()[-1].strip("| ").split(" | ")[1:]
    alone = report.summary(study.only(["ours"]), curves)
    assert len(both) == 2 and both[1] in alone and all(cell in report.tables(study, curves) for cell in both)


def test_the_report_tells_of_fallbacks_and_warnings_once(tmp_path):
    study = load(write(tmp_path, STUDY.replace("CartPole-v1", "CartPole-v0")), False)
    pairs = store(tmp_path, study, [finished(1, 2) | {"warnings": ["old"]}, finished(1, 2)] * 2)
    assert report.notes(study.only(["stock"]), pairs) == [
        "- dqn.yml has no entry for CartPole-v0, so stock has its default one.",
        "- stock on CartPole-v0 warns: old",
    ]


def test_numbers_get_the_types_that_the_class_declares():
    typed = entries.typed(
        "ppo", {"n_epochs": 1e1, "gamma": "9e-1", "n_envs": 2.0, "learning_rate": "lin_1", "target_kl": None}
    )
    assert [*map(repr, typed.values())] == ["10", "0.9", "2", "'lin_1'", "None"]


def test_a_name_that_no_font_can_show_gets_one_warning(tmp_path):
    study = load(write(tmp_path, STUDY.replace("  stock:", "  \U0010fff0\U0010fff1:")), False)
    curves = report.gather(study, store(tmp_path, study, [finished(1, 2)] * 2))[1]
    with pytest.warns(match="No font has") as caught:
        picture.draw(study, curves, tmp_path / "study.png")
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ([7, 8, 9], "is ahead of"),
        ([-5, -6, -4], "is behind"),
        ([1, 9, 3], "too close"),
        ([9], "too close to tell with 1 seed:"),
    ],
)
def test_the_verdict(ours, words):
    assert words in pair.verdict("Task", {"stock": np.array([1.0, 2, 3])[: len(ours)], "ours": np.array(ours, float)})


@pytest.mark.parametrize("algo", [*pair.OURS, "Coherent_PPO"])
def test_a_pair_shares_one_config(algo, tmp_path):
    study = load(pair.write_study(tmp_path, "MountainCar-v0" if algo == "dqn" else "Pendulum-v1", algo, None, "1-5"), False)
    stock, ours = study.runs[:2]
    assert stock.hyperparams == ours.hyperparams and ours.algo == pair.OURS[stock.algo]
    assert 20_000 <= stock.hyperparams["n_timesteps"] <= 100_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env Hoper-v5 --algo ppo", "Did you mean `Hopper-v5`"),
        ("--env CartPole-v1 --algo trpo", "`--algo` cannot be"),
        ("--env CartPole-v1 --algo sac", "sac cannot be built on CartPole-v1"),
        ("--env CartPole-v1 --algo ppo --steps 0", "--steps"),
    ],
)
def test_a_wrong_pair_is_refused(script, arguments, message):
    with pytest.raises(SystemExit, match=message):
        script("sb3_coherent_lktd.compare.command", *arguments.split())


def test_a_missing_extra_is_named(script, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rliable", None)
    with pytest.raises(SystemExit):
        script("sb3_coherent_lktd.compare.command", "study.yml")
    assert "pip install 'sb3-coherent-lktd[bench]'" in capsys.readouterr().err


def test_the_probability_of_improvement_is_rliables():
    first, second = np.random.randint(4, size=(2, 7, 3))
    assert report._improvement(first, second) == pytest.approx(metrics.probability_of_improvement(first, second))


def test_an_arms_name_stays_text_in_paths_tables_and_pictures(tmp_path, script):
    path = write(tmp_path, STUDY.replace("  stock:", "  '../$\\x{$ | <b>':"))
    store(tmp_path, load(path, False), [finished(1, 2)] * 2)
    assert r"| ../\$\\x{\$ \| \<b\> |" in script("sb3_coherent_lktd.compare.command", path, "--report", "--results", tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["logs", "study.jsonl", "study.md", "study.png", "study.yml"]
    assert len(list(tmp_path.glob("logs/*/dqn/CartPole-v1_1/output.txt"))) == 1


def test_a_run_that_stops_early_keeps_its_last_evaluation_and_cuts_no_other(tmp_path):
    study = load(write(tmp_path), False).only(["stock"])
    pairs = store(tmp_path, study, [finished(1, 2), finished(5) | {"steps": [10], "training": [1]}])
    assert report.gather(study, pairs)[1]["stock", "CartPole-v1"].evaluation.tolist() == [[1, 2], [5, 5]]
    assert report.notes(study, pairs) == ["- stock on CartPole-v1 stopped early on seed 2, and keeps its last evaluation."]


def test_nested_keys_that_are_numbers_stay_numbers(tmp_path):
    study = load(write(tmp_path, STUDY.replace("learning_rate: 1e-3", "env_kwargs: {pay: {0: 1, '2': 3}}")), False)
    assert study.runs[0].hyperparams["env_kwargs"] == {"pay": {0: 1, "2": 3}}
