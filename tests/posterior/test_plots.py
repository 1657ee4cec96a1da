import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import LKTDDQN
from sb3_coherent_lktd.posterior.plots import plot_q_densities, plot_value_surface, plot_vote_map
from tests.lktd.helpers import make

pytestmark = pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")


@pytest.fixture
def model():
    """Q is the observation, and a little noise."""
    plt.switch_backend("agg")
    model = make(LKTDDQN, ensemble_interval=1, policy_kwargs={"net_arch": []})
    model.q_net.q_net[0].weight.data = th.eye(3)
    for _ in range(50):
        model.q_net.q_net[0].bias.data.normal_(std=0.01)
        model.ensemble.record_update()
    yield model
    plt.close("all")


def test_densities_lie_at_the_q_values_and_names_stay_text(model):
    figure = plot_q_densities(model, np.array([0, 1, 0.5]), ["$\\bad{$", "_up", "c"])
    figure.savefig(io.BytesIO())
    (ax,) = figure.axes
    assert [text.get_text() for text in ax.get_legend().texts] == ["\\$\\bad{\\$: 0%", " _up: 100%", "c: 0%"]
    peaks = [max(area.get_paths()[0].vertices, key=lambda point: point[1])[0] for area in ax.collections]
    assert peaks == pytest.approx([0, 1, 0.5], abs=0.02)


def test_the_vote_map_has_the_first_coordinate_across_and_the_second_up(model):
    figure = plot_vote_map(model, cells=2, coordinates=(2, 0), bounds=((0, 4), (1, 3)), observation=[0, 2, 0])
    shares = [ax.images[0].get_array().tolist() for ax in figure.axes[:3]]
    assert shares == [[[0, 0], [1, 0]], [[1, 0], [0, 0]], [[0, 1], [0, 1]]]
    assert figure.axes[0].images[0].origin == "lower" and figure.axes[0].get_xlim() == (0, 4)


def test_the_vote_map_hatches_the_cells_with_no_data(model):
    assert not plot_vote_map(model).axes[0].patches
    for point in ([0.5, 0.5, 0], [0.5, -0.5, 0], [-0.5, 0.5, 9], [-7, -7, 0]):
        model.replay_buffer.add(np.array(point), np.zeros(3), np.zeros(1), 0, False, [{}])
    assert [patch.get_xy() for patch in plot_vote_map(model, cells=2).axes[0].patches] == [(-1, -1)]


def test_maps_are_in_the_tasks_own_units(model):
    model.set_env(env := VecNormalize(model.env))
    env.obs_rms.mean[1] = 5
    assert not plot_vote_map(model).axes[1].images[0].get_array().any()


def test_the_surface_is_the_value_with_its_spread_as_colour(model):
    surface, colours = plot_value_surface(model, cells=4).axes
    assert (surface.zz_dataLim.x0, surface.zz_dataLim.x1) == pytest.approx((0, 0.75), abs=0.01)
    assert colours.get_ylim() == pytest.approx((0, 0.01), abs=0.003)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda model: plot_q_densities(model, np.ones((2, 3))), "observation"),
        (lambda model: plot_q_densities(model, np.ones(3), ["a"]), "action_names"),
        (lambda model: plot_vote_map(model, coordinates=(0, 3)), "coordinates"),
        (lambda model: plot_value_surface(model, bounds=((0, 1), (0, np.inf))), "bounds"),
    ],
)
def test_bad_input_is_refused(model, call, name):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        call(model)
