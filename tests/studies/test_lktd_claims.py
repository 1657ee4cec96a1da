import numpy as np
import pytest

from sb3_coherent_lktd.compare.report import Curves
from studies.lktd_claims import measures


def test_the_measures_of_a_worked_example():
    training = [[np.nan, 10, 20, 90], [5, 40, 8, 12], [7, 70, 50, 60]]
    evaluation = [[0, 40, 20, 20], [10, 20, 100, 30], [100, 0, 120, 140]]
    curves = Curves(np.array([2500, 5000, 7500, 10_000]), np.array(training), np.array(evaluation), [], 0)
    # Training: 360 / 9, and (10 + 8 + 12) / 3. Evaluation: 600 / 12, and 190 / 3. Best so far: (120 + 230 + 460) / 12.
    assert measures(curves, optimal=100) == ["40", "10", "50", "63", "68", "40", "2.5k, 7.5k, never"]


@pytest.mark.parametrize(("arguments", "message"), [(["--arms", "Adm"], "no arm `Adm`"), (["--results", "."], "no seed")])
def test_what_is_missing_is_named(script, arguments, message):
    with pytest.raises(SystemExit, match=message):
        script("studies.lktd_claims", *arguments)
