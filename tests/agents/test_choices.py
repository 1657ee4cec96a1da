"""CoherentDQN with MultiDiscrete and MultiBinary actions."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_coherent_lktd import LKTDDQN, CoherentDQN
from tests.agents.helpers import make
from tests.helpers import ToyEnv, saved, toy_envs, weights

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)
SPACES = [spaces.MultiDiscrete([2, 4, 3]), spaces.MultiBinary(3), spaces.MultiDiscrete([5])]


class Switches(gym.Env):
    """Each dimension pays 1 for the option that the state shows. With masks that one is forbidden in the first dimension."""

    def __init__(self, space, sizes):
        self.observation_space, self.action_space, self.sizes = spaces.MultiDiscrete(sizes), space, sizes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.integers(self.sizes)
        return self.state, {}

    def step(self, action):
        reward = float(np.sum(action == self.state))
        return self.reset()[0], reward, False, False, {}


class MaskedSwitches(Switches):
    def action_masks(self):
        return np.arange(sum(self.sizes)) != self.state[0]

    def step(self, action):
        assert action[0] != self.state[0]
        return super().step(action)


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_it_trains_predicts_and_resumes(space):
    model = make(toy_envs(11, 7, action_space=space), exploration_final_eps=0.5).learn(80)
    loaded = CoherentDQN.load(saved(model), model.get_env())
    for actor, deterministic in itertools.product([loaded, *map(loaded.ensemble_policy, ("vote", "lower"))], [False, True]):
        assert space.contains(actor.predict(OBSERVATIONS[0], deterministic=deterministic)[0])
        assert actor.predict(OBSERVATIONS, deterministic=deterministic)[0].shape == (20, *space.shape)
    greedy = model.predict(OBSERVATIONS, deterministic=True)[0]
    np.testing.assert_array_equal(loaded.ensemble_policy().predict(OBSERVATIONS)[0], greedy)
    assert not weights(loaded.learn(40)).equal(weights(model))


def test_an_options_value_is_that_of_the_best_action_with_it():
    model = make(ToyEnv(action_space=SPACES[0])).learn(60)
    with th.no_grad():
        first, second, third = model.q_net.member_values(th.as_tensor(OBSERVATIONS[:1])).mean(0)[0].split([2, 4, 3])
    table, q = (first[:, None, None] + second[:, None] + third) / 3, model.predict_q(OBSERVATIONS[0])
    expected = th.cat([table.amax(axes) for axes in ((1, 2), (0, 2), (0, 1))])
    np.testing.assert_allclose(model._q_samples(OBSERVATIONS[0]).mean(0), expected, atol=1e-3)
    own = q.mean[model.predict(OBSERVATIONS[0], deterministic=True)[0] + [0, 2, 6]]
    np.testing.assert_allclose(own, own[0], rtol=1e-6)
    assert [part.sum() for part in np.split(q.votes, [2, 6])] == [1, 1, 1]


@pytest.mark.parametrize(
    ("space", "sizes"), [(spaces.MultiDiscrete([3, 2, 4, 3]), [3, 2, 4, 3]), (spaces.MultiBinary(8), [2] * 8)]
)
def test_it_learns_every_dimension_and_the_value(space, sizes):
    model = CoherentDQN("MlpPolicy", Switches(space, sizes), gamma=0.5, n_chains=4, train_freq=2, seed=0).learn(2000)
    states = np.random.randint(sizes, size=(100, len(sizes)))
    assert (model.predict(states, deterministic=True)[0] == states).mean() > 0.97
    assert model.predict_q(states).mean.max(1).mean() == pytest.approx(2 * len(sizes), rel=0.1)


def test_masks_hold_for_each_dimension_online_and_in_a_log():
    online = make(MaskedSwitches(spaces.MultiDiscrete([2, 3]), [2, 3]), gamma=0.5, train_freq=1, batch_size=32).learn(400)
    offline = CoherentDQN.from_transitions(online.replay_buffer, gamma=0.5, n_chains=4, seed=0).learn_offline(300)
    for model in online, offline:
        q = model.predict_q([0, 2], action_masks=[0, 1, 1, 1, 1])
        assert q.mean[0] == -np.inf and q.mean[[1, 4]] == pytest.approx([2, 2], abs=0.3)
        assert model.predict([0, 2], deterministic=True, action_masks=[0, 1, 1, 1, 1])[0].tolist() == [1, 2]
    with pytest.raises(ValueError, match="allows no action"):
        online.predict([0, 2], action_masks=[1, 1, 0, 0, 0])


def test_the_cost_grows_with_the_sum_of_the_choices():
    model = make(ToyEnv(action_space=spaces.MultiDiscrete([10] * 30))).learn(40)
    assert model.predict_q(OBSERVATIONS).mean.shape == (20, 300) and len(weights(model)) < 150_000


def test_what_cannot_work_is_refused_by_name():
    for space in spaces.MultiDiscrete([[2, 2], [3, 3]]), spaces.MultiDiscrete([2, 2], start=[1, 0]):
        with pytest.raises(ValueError, match="`action_space`"):
            make(ToyEnv(action_space=space))
    with pytest.raises(ValueError, match="`action_space`"):
        make(ToyEnv(action_space=SPACES[0]), cls=LKTDDQN)
    with pytest.raises(ValueError, match="stock DQN"):
        make(ToyEnv(action_space=SPACES[0])).to_plain()
