"""A deterministic evaluation curve, for the scripts that train a class without the Zoo."""

from collections.abc import Sequence

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

EPISODES = 10


class Evaluations(BaseCallback):
    """Every ``interval`` steps, keep the mean reward of 10 episodes and the latest value of some logs."""

    def __init__(self, env: str, seed: int, interval: int, logs: Sequence[str] = ()) -> None:
        super().__init__()
        self.env = make_vec_env(env, n_envs=EPISODES, seed=10_000 + seed, env_kwargs={"render_mode": None})
        self.interval = interval
        self.rewards: list[float] = []
        self.logs: dict[str, list[float | None]] = {name: [] for name in logs}
        self._latest: dict[str, float] = {}

    def _on_step(self) -> bool:
        values = self.logger.name_to_value
        self._latest |= {name: float(f"{values[name]:.3g}") for name in self.logs if name in values}
        if self.num_timesteps % self.interval:
            return True
        self.rewards.append(round(float(evaluate_policy(self.model, self.env, EPISODES)[0]), 2))
        for name, curve in self.logs.items():
            curve.append(self._latest.get(name))
        return True
