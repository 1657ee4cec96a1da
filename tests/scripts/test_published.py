"""The studies in docs/results.md are those of the stored curves, under today's hyperparameters."""

import re
from pathlib import Path

import pytest

from sb3_coherent_lktd.compare import records, report
from sb3_coherent_lktd.compare.study import load
from scripts import chains

ROOT = Path(__file__).parents[2]
RESULTS = (ROOT / "docs/results.md").read_text(encoding="utf-8")
SECTIONS = RESULTS.split("python -m sb3_coherent_lktd.compare ")[1:]

assert SECTIONS


def without_intervals(tables):
    return re.sub(r" \(\S+ to \S+\)", "", tables)


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.split()[0])
def test_a_published_study_follows_from_its_curves(section, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(report, "RESAMPLES", 2)
    study = load(ROOT / section.partition("\n")[0], build_models=False)
    seeds, curves = report.gather(study, records.read(ROOT / f"results/studies/{study.name}.jsonl", study))
    assert seeds == list(study.seeds)
    assert without_intervals(report.summary(study, curves)) in without_intervals(section)
    stored = (ROOT / f"results/studies/{study.name}.md").read_text(encoding="utf-8")
    assert without_intervals(report.tables(study, curves)) in without_intervals(stored)


@pytest.mark.parametrize("measure", chains.MEASURES)
def test_the_published_measures_of_the_chains_follow_from_all_of_their_runs(measure):
    stored = sorted(record["key"] for record in chains.stored() if record["key"][0] == measure)
    assert stored == sorted(key for key in chains.planned() if key[0] == measure)
    assert chains.table(measure.split("/")[0]) in RESULTS


def test_the_published_measures_of_the_papers_claims_follow_from_the_curves(script):
    seeds, table = script("check_claims").split("\n\n", 1)
    assert seeds.startswith("5 of 5 seeds")
    assert table in (ROOT / "results/claims.md").read_text(encoding="utf-8")
