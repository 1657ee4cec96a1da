"""The next action of every sampled transition is the one that its environment really got."""

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA
from tests.helpers import Call
from tests.lktd.helpers import Counter, make


def counters(*names):
    return DummyVecEnv([lambda name=name: Counter(name, 5 + name, terminates=name == 1) for name in names])


def assert_next_actions_were_taken(model, envs):
    batch, next_actions = model._sample_batch(1000)
    checked = 0
    for (name, start), (other, step), action, following in zip(
        batch.observations.int().tolist(),
        batch.next_observations.int().tolist(),
        batch.actions[:, 0],
        next_actions,
        strict=True,
    ):
        env = envs[name]
        assert other == name and 0 < step - start <= model.n_steps and action == env.actions[start]
        if step % env.length and step < len(env.actions):
            assert following == env.actions[step]
            checked += 1
    assert checked > 300


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("buffer_size", [45, 900])
def test_with_several_environments_and_updates_in_between(n_steps, buffer_size):
    env = counters(0, 1, 2)
    model = make(LKTDSARSA, env, n_steps=n_steps, buffer_size=buffer_size, exploration_final_eps=0.8, train_freq=2)
    model.learn(60).learn(54, reset_num_timesteps=False)
    assert_next_actions_were_taken(model, [monitor.unwrapped for monitor in env.envs])


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("buffer_size", [45, 900])
def test_after_a_change_in_the_number_of_environments(n_steps, buffer_size):
    first, second = counters(0, 1, 2), counters(3, 4)
    model = make(LKTDSARSA, first, n_steps=n_steps, buffer_size=buffer_size, exploration_final_eps=0.8).learn(108)
    model.set_env(second)
    model.learn(8)
    assert_next_actions_were_taken(model, [monitor.unwrapped for monitor in first.envs + second.envs])


def test_a_truncation_gets_the_action_for_its_last_observation():
    class Rewinding(Counter):
        def reset(self, **kwargs):
            self.actions = []
            return super().reset(**kwargs)

    settings = {"learning_rate": 0, "learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = make(LKTDSARSA, Rewinding(0, 3), **settings, policy_kwargs={"net_arch": []})
    layer = model.q_net.q_net[0]  # Q(t, a) = at - a²/2, so the greedy action is t.
    layer.weight.data[:, 1], layer.bias.data = th.arange(5.0), -(th.arange(5.0) ** 2) / 2
    assert model.learn(8).replay_buffer.next_actions[:6, 0].tolist() == [1, 2, 3, 1, 2, 3]


def test_an_action_planned_for_one_observation_is_not_used_for_another():
    model, actions = make(LKTDSARSA).learn(12), []
    model._planned[1][:] = 99
    model.learn(4, Call(step=lambda callback: actions.extend(callback.locals["actions"])))
    assert np.max(actions) < 3


def test_a_buffer_with_no_next_actions_is_refused_and_the_old_one_kept(tmp_path):
    make(LKTDDQN).learn(12).save_replay_buffer(tmp_path / "buffer")
    model = make(LKTDSARSA).learn(20)
    with pytest.raises(ValueError, match="no next action"):
        model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 20
