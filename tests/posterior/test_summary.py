import warnings

import numpy as np
import pytest
from scipy import signal

from sb3_coherent_lktd import PosteriorWarning, QPosterior
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.metrics import score


def chain(correlation, length=1000, series=(20, 3)):
    noise = np.random.default_rng(0).standard_normal((length + 2000, *series))
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=0)[2000:]


def test_the_fields_are_the_statistics_of_the_samples(monkeypatch):
    monkeypatch.setattr(summary, "_MAX_NUMBERS", 700)
    samples = chain(0, 101, (7, 3))
    q = summary.summarize(summary.Draws(samples, independent=False), 0.9)
    ordered, greedy = np.sort(samples, axis=0), samples.argmax(2)
    votes = [[np.count_nonzero(greedy[:, row] == action) / 101 for action in range(3)] for row in range(7)]
    expected = [samples.mean(0), samples.std(0), ordered[5], ordered[95], votes]
    np.testing.assert_allclose([q.mean, q.std, q.lower, q.upper, q.votes], expected)


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
def test_the_effective_size_is_that_of_an_autoregressive_chain(correlation):
    expected = 4000 * (1 - correlation) / (1 + correlation)
    assert summary.summarize(summary.Draws(chain(correlation, 4000), independent=False), 0.95).effective_size == pytest.approx(
        expected, rel=0.12
    )


@pytest.mark.parametrize(
    ("samples", "level", "expected"),
    [
        (chain(0.5), 0.95, []),
        (chain(0.5), 0.999, ["The 1000 members"]),
        (chain(0.98), 0.95, ["The 1000 members"]),
        (chain(0, 30), 0.95, ["The 30 members a"]),
        (chain(0, 30), 0.8, []),
        (chain(0, 1), 0.5, ["The 1 members ar"]),
        (np.ones((100, 2, 3)), 0.5, ["The 100 members "]),
        (chain(0.5) + np.linspace(0, 4, 1000)[:, None, None], 0.95, ["The chain is sti", "The 1000 members"]),
    ],
)
def test_warnings_come_when_the_samples_are_few_or_drifting(samples, level, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summary.warn_if_unreliable(summary.summarize(summary.Draws(samples, independent=False), level), 1)
    assert [(each.category, str(each.message)[:16]) for each in caught] == [(PosteriorWarning, text) for text in expected]


def test_the_metrics_on_a_case_worked_by_hand():
    values = np.array([[1.0, 1, 0], [2, 0, 0]])
    mean, votes = np.array([[1.0, 2, 0], [0, 0, 0]]), np.array([[0.5, 0.3, 0.2], [0.6, 0.4, 0]])
    q = QPosterior(mean, None, mean - 0.5, mean + 0.25, votes, None, 0.9, 100, 1, None)
    expected = {
        "mse": [2, 0.5, 0],
        "vote_mse": [0.08, 0.1, 0.02],
        "soar": [np.nan, 0.4, 0.1],
        "coverage": [0.5, 0.5, 1],
        "width": [0.75] * 3,
        "interval_score": [0.75 + 20 * 1.75 / 2, 0.75 + 20 * 0.5 / 2, 0.75],
    }
    found = score(q, values)
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()))
    with pytest.raises(ValueError, match="batch, actions"):
        score(q, values[0])
