"""The reports are those of the stored runs, under today's hyperparameters, and the pages of results quote them."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import agents
from sb3_coherent_lktd.compare import records, report
from sb3_coherent_lktd.compare.stamp import code_stamp
from sb3_coherent_lktd.compare.study import load
from studies import (
    ablation,
    control_suite,
    ddpg_ablation,
    ddpg_report,
    deep_sea,
    evaluation,
    hard_tasks,
    intervals,
    logs,
    mixed_actions,
    real_gains,
    real_intervals,
    tables,
    takeover,
)
from studies.stale import stale

ROOT = Path(__file__).parents[2]
PAGES = [page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/results_*.md"))]
RESULTS = "".join(PAGES)
#: The table of claims has words and no figures.
SECTIONS = [section for page in PAGES for section in page.split("\n## ")[1:] if "| Claim |" not in section]
MEASUREMENTS = [module.STUDY for module in (ablation, agents, control_suite, deep_sea, evaluation, intervals, logs, tables)]
MEASUREMENTS += [module.STUDY for module in (ddpg_ablation, hard_tasks, mixed_actions, real_gains, real_intervals, takeover)]

assert SECTIONS


def without_intervals(tables):
    return re.sub(r" \(\S+ to \S+\)", "", tables)


def rows(text):
    """The rows of all tables, less their headers."""
    bodies = re.findall(r"^\| --- .*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in line.strip("|").split("|")] for body in bodies for line in body.splitlines()]


@pytest.mark.parametrize("path", sorted(ROOT.glob("studies/*.yml")), ids=lambda path: path.stem)
def test_a_studys_report_follows_from_its_curves_and_is_linked(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(report, "RESAMPLES", 2)
    study = load(path, build_models=False)
    seeds, curves = report.gather(study, records.read(ROOT / f"results/studies/{study.name}.jsonl", study))
    assert seeds == list(study.seeds)
    stored = without_intervals((ROOT / f"results/studies/{study.name}.md").read_text(encoding="utf-8"))
    assert without_intervals(report.summary(study, curves)) in stored
    assert without_intervals(report.tables(study, curves)) in stored
    assert f"(../results/studies/{study.name}.md)" in RESULTS


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_a_table_quotes_the_reports_that_its_section_links_to(section):
    reports = {*re.findall(r"\(\.\./(results/[\w/]+\.md)", section)}
    sources = [row for path in reports for row in rows((ROOT / path).read_text(encoding="utf-8"))]
    assert rows(section)
    for label, *figures in rows(section):
        cells = {cell for row in sources if {label, label.partition(",")[0]} & {*row} for cell in row}
        assert {*figures} - {""} <= cells | {*map(without_intervals, cells)}, label


@pytest.mark.parametrize("study", MEASUREMENTS, ids=lambda study: study.name)
def test_a_measurements_report_follows_from_all_of_its_runs_and_is_linked(study):
    assert not study.missing() and f"(../results/{study.name}.md" in RESULTS
    assert study.report(study) == (ROOT / f"results/{study.name}.md").read_text(encoding="utf-8")


def test_a_result_of_other_code_is_found(tmp_path):
    (tmp_path / "fresh.jsonl").write_text(line := json.dumps({"code": code_stamp()}) + "\n")
    (tmp_path / "old.jsonl").write_text(line + '{"code": "abc"}\n{}\n')
    assert stale(tmp_path) == {"old.jsonl": {"abc": 1, "no stamp": 1}}


def test_the_published_measures_of_the_papers_claims_follow_from_the_curves(script):
    seeds, table = script("studies.lktd_claims").split("\n\n", 1)
    assert seeds.startswith("5 of 5 seeds")
    assert table in (ROOT / "results/claims.md").read_text(encoding="utf-8")


def test_the_report_beside_published_returns_follows_from_the_curves():
    assert ddpg_report.text() == (ROOT / "results/ddpg.md").read_text(encoding="utf-8")
    for ax, cell in zip(ddpg_report.picture().axes, ddpg_report.curves().values(), strict=True):
        assert [*ax.lines[0].get_ydata()] == [*cell.evaluation.mean(0)]


def test_the_suites_picture_shows_the_stored_returns():
    rows = control_suite.returns(control_suite.STUDY)["Ours"]
    bars = [bar.get_width() for bar in control_suite.picture(control_suite.STUDY).axes[0].patches]
    assert bars == pytest.approx([rows.mean(), *sorted(rows)])
