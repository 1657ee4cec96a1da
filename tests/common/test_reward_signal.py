"""The test of whether an episode's rewards give a policy anything to learn from."""

import numpy as np
import pytest
from scipy import signal

from sb3_coherent_lktd.common.reward_signal import MEMORY, SignalDetector

STEPS = 200


def actions_of(rng, steps=STEPS, dimensions=2, is_bold=False):
    memory, size = (0.98, 2.0) if is_bold else (0.3, 0.5)
    noise = signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=(steps + 200, dimensions)), axis=0)
    return (size * noise[-steps:]).clip(-1, 1)


def changes(actions):
    return np.diff(actions, axis=0, prepend=0)


#: What users add to a task's rewards, none of which tells an agent where to go
DISGUISES = {
    "nothing": lambda rng, actions: 0,
    "less 1e-6": lambda rng, actions: -1e-6,
    "plus 5": lambda rng, actions: 5,
    "noise": lambda rng, actions: 0.01 * rng.normal(size=len(actions)),
    "uniform noise": lambda rng, actions: 0.01 * rng.uniform(size=len(actions)),
    "effort": lambda rng, actions: -0.01 * np.square(actions) @ [1, 3],
    "jerks": lambda rng, actions: -0.01 * np.square(changes(actions)).sum(1),
    "the size of jerks": lambda rng, actions: -0.01 * np.linalg.norm(changes(actions), axis=1),
    "all at once": lambda rng, actions: 0.01 * (rng.normal(size=len(actions)) - np.abs(changes(actions)).sum(1)) - 1,
}
SIGNALS = {
    "one reward": lambda rng, actions: np.eye(STEPS)[70],
    "a few rewards in a row": lambda rng, actions: np.eye(STEPS)[70:80].sum(0),
    "rewards at random times": lambda rng, actions: rng.random(STEPS) < 0.15,
    "a success in half of the steps": lambda rng, actions: rng.random(STEPS) < 0.5,
    "the same at a price": lambda rng, actions: (rng.random(STEPS) < 0.5) - 0.5 * np.square(actions).sum(1),
    "a smooth reward": lambda rng, actions: np.sin(np.arange(STEPS) / 30),
    "a better side of an action": lambda rng, actions: actions[:, 0],
}


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("disguise", DISGUISES)
def test_no_disguise_changes_the_answer(disguise, scale):
    rng, detector = np.random.default_rng(0), SignalDetector()

    def judge(reward, is_bold):
        actions = actions_of(rng, is_bold=is_bold)
        rewards = scale * (np.zeros(STEPS) + reward(rng, actions) + DISGUISES[disguise](rng, actions))
        return detector.has_signal(rewards.astype(np.float32).astype(float), actions, False)

    assert not any(judge(DISGUISES["nothing"], episode % 2) for episode in range(12))
    assert judge(SIGNALS["a few rewards in a row"], True)
    assert not judge(DISGUISES["nothing"], False)  # The search goes on when a reward is missed again.
    assert all(judge(reward, is_bold) for reward in SIGNALS.values() for is_bold in (False, True))


def test_noise_is_seldom_taken_for_a_signal():
    rng, detector = np.random.default_rng(1), SignalDetector()
    lengths = rng.integers(10, 100, 300)
    assert sum(detector.has_signal(rng.normal(size=steps), actions_of(rng, steps), False) for steps in lengths) <= 6


@pytest.mark.parametrize("steps", [10, 25])
@pytest.mark.parametrize("place", [1, 4, -1])
def test_a_short_episode_shows_its_one_reward(steps, place):
    assert SignalDetector().has_signal(np.eye(steps)[place], actions_of(np.random.default_rng(2), steps), False)


@pytest.mark.parametrize(("reward", "matters"), [(0, False), (-1, True), (1, True)])
def test_an_early_end_matters_unless_the_steps_pay_nothing(reward, matters):
    actions = np.random.default_rng(3).integers(2, size=(30, 1))
    assert SignalDetector().has_signal(np.full(30, float(reward)), actions, True) == matters


def test_staying_alive_is_a_signal_for_a_while_after_a_fall():
    rng, detector = np.random.default_rng(4), SignalDetector()
    detector.has_signal(np.ones(50), actions_of(rng, 50), True)
    answers = [detector.has_signal(np.ones(STEPS), actions_of(rng), False) for _ in range(MEMORY + 1)]
    assert answers == [True] * MEMORY + [False]


@pytest.mark.parametrize("change", [-1, 1])
def test_noisy_rewards_are_a_signal_once_their_mean_has_moved(change):
    rng, detector = np.random.default_rng(5), SignalDetector()
    answers = [detector.has_signal(rng.normal(mean, 0.4, STEPS), actions_of(rng), False) for mean in (0, 0, change)]
    assert answers == [False, False, True]


def test_a_noisy_cost_with_two_levels_is_no_signal():
    rng = np.random.default_rng(8)
    actions = rng.integers(2, size=(STEPS, 1))
    assert not SignalDetector().has_signal(0.01 * rng.normal(size=STEPS) - actions[:, 0], actions, False)


def test_a_cost_for_switching_between_choices_is_no_signal():
    actions = np.random.default_rng(6).integers(5, size=(STEPS, 1)).repeat(3, 0)
    assert not SignalDetector().has_signal(-1 - 0.1 * (changes(actions) != 0)[:, 0], actions, False)


@pytest.mark.parametrize(("middle", "radius"), [(0, 1e-3), (0, 500), (300, 10)])
@pytest.mark.parametrize("dimensions", [1, 6])
def test_the_units_of_the_actions_do_not_matter(middle, radius, dimensions):
    rng, detector = np.random.default_rng(7), SignalDetector()
    for episode in range(8):
        scaled = actions_of(rng, dimensions=dimensions, is_bold=episode % 2)
        rewards = (-1 - 0.1 * np.square(scaled).sum(1)).astype(np.float32).astype(float)
        assert not detector.has_signal(rewards, middle + radius * scaled, False)
    assert detector.has_signal(rewards + np.eye(STEPS)[70], middle + radius * scaled, False)
