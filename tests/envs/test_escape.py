import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats
from stable_baselines3.common import env_checker

from sb3_coherent_lktd import LKTDDQN
from sb3_coherent_lktd.envs import ESCAPE_ID
from sb3_coherent_lktd.envs.escape_solution import grid_centres, optimal_probabilities, optimal_q, score_escape

NORTH, SOUTH, EAST, WEST = range(4)


@pytest.fixture
def env():
    env = gym.make(ESCAPE_ID, render_mode="rgb_array")
    env.reset(seed=0)
    return env


@pytest.mark.filterwarnings("error")
def test_both_checkers_pass(env):
    check_env(env.unwrapped)
    env_checker.check_env(env.unwrapped)


@pytest.mark.parametrize(("action", "direction"), [(NORTH, (0, 1)), (SOUTH, (0, -1)), (EAST, (1, 0)), (WEST, (-1, 0))])
def test_a_step_has_a_uniform_length(env, action, direction):
    moves = np.array([env.step(action)[0] - 0.5 for _ in range(500) if env.reset(options={"state": (0.5, 0.5)})])
    assert stats.kstest(moves @ direction, "uniform", (0, 0.3)).pvalue > 0.01 and not (moves @ direction[::-1]).any()


def test_walls_stop_the_agent_and_time_runs_out_after_200_steps(env):
    steps = [env.step((SOUTH, WEST)[index % 2]) for index in range(200)]
    assert steps[-1][0].tolist() == [0, 0]
    assert [step[1:4] for step in steps] == [(-1, False, False)] * 199 + [(-1, False, True)]


def test_episodes_start_uniformly_outside_the_goal(env):
    counts = np.histogram2d(*np.transpose([env.reset()[0] for _ in range(5000)]), bins=10, range=[(0, 1)] * 2)[0].ravel()
    assert counts[-1] == 0 and stats.chisquare(counts[:-1]).pvalue > 0.01


def test_the_picture_shows_the_goal_at_the_top_right_and_the_agent(env):
    env.reset(options={"state": (0.75, 0.25)})
    image = env.render()
    assert (image[5, -5].argmax(), image[180, 180].argmax(), np.ptp(image[60, 60])) == (1, 0, 0)


@pytest.mark.parametrize("state", [(0.05, 0.05), (0.55, 0.25), (0.85, 0.95), (0.95, 0.35), (0.013, 0.887)])
def test_q_star_is_the_monte_carlo_return_of_eq_42(env, state):
    def discounted_return(action):
        env.reset(options={"state": state})
        total, discount, done = 0, 1, False
        while not done:
            (x, y), reward, done, *_ = env.step(action)
            total, discount, action = total + discount * reward, 0.9 * discount, NORTH if x >= y else EAST
        return total

    env = env.unwrapped
    returns = np.array([[discounted_return(action) for action in range(4)] for _ in range(1500)])
    assert (np.abs(returns.mean(0) - optimal_q(state)) < 3.5 * stats.sem(returns) + 0.005).all()


def test_the_optimal_policy_is_a_tie_but_along_the_goals_walls():
    centres = grid_centres()
    expected = [[0, 0, 1, 0] if y > 0.9 else [1, 0, 0, 0] if x > 0.9 else [0.5, 0, 0.5, 0] for x, y in centres]
    assert len(centres) == 99 and optimal_probabilities(centres).tolist() == expected
    assert not optimal_q((0.95, 1)).any() and optimal_q((0.2, 0.3), gamma=0).tolist() == [-1] * 4


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_a_model_is_scored_at_its_own_discount():
    model = LKTDDQN(
        "MlpPolicy", ESCAPE_ID, gamma=0, train_freq=1, ensemble_size=20, learning_rate=0.01, ensemble_interval=1, seed=0
    )
    assert (score_escape(model.learn(250))["mse"] < 0.01).all()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda env: env.step(-1), "action"),
        (lambda env: env.step(1.5), "action"),
        (lambda env: env.reset(options={"state": (0.95, 0.95)}), "state"),
        (lambda env: env.reset(options={"state": (2, 0)}), "state"),
        (lambda env: optimal_q((0.5, np.nan)), "states"),
        (lambda env: optimal_q((0.5, 0.5), gamma=2), "gamma"),
    ],
)
def test_bad_input_is_refused(env, call, name):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        call(env.unwrapped)
