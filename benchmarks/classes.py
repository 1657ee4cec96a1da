"""Time each class beside its stock parent, on one thread, and compare their peak memory. It needs the mujoco extra.

python -m benchmarks.classes                  # the ratios
python -m benchmarks.classes --growth         # what ten times the rollout, environments, batch or parameters cost
python -m benchmarks.classes --only LKTD SAC  # the rows whose names hold one of these

Each arm trains in a process of its own, and they take turns, so that a machine's changes of pace cancel in the ratios.
SBX has its rows if `sbx-rl` is installed.
"""

import argparse
import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import resource
import sys
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from sb3_contrib import TQC
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

from sb3_coherent_lktd import (
    LKTD,
    LKTDDQN,
    LKTDSARSA,
    CoherentA2C,
    CoherentDDPG,
    CoherentPPO,
    CoherentSAC,
    CoherentTD3,
    CoherentTQC,
)
from sb3_coherent_lktd.zoo.registration import hyperparams_path
from studies.measuring import print_table


class Arm(NamedTuple):
    """A model, and the environment steps in one of its turns. ``arguments`` may hold ``n_envs`` and ``policy``."""

    name: str
    cls: Any  # or the name of one of SBX's, which is imported in the arm's own process
    env: Any
    steps: int
    arguments: dict[str, Any]

    def build(self, seed: int, device: str) -> Any:
        arguments = dict(self.arguments)
        env = make_vec_env(self.env, arguments.pop("n_envs", 1), env_kwargs={"render_mode": None})
        cls = getattr(importlib.import_module("sbx"), self.cls) if isinstance(self.cls, str) else self.cls
        return cls(arguments.pop("policy", "MlpPolicy"), env, seed=seed, device=device, **arguments)

    def but(self, name: str, cls: Any = None, steps: int = 0, **arguments: Any) -> "Arm":
        return Arm(name, cls or self.cls, self.env, steps or self.steps, self.arguments | arguments)

    def fused(self, **optimizer_kwargs: Any) -> "Arm":
        """The stock class with torch's fused Adam, which the coherent classes use by default."""
        more = {"optimizer_kwargs": {"fused": True, **optimizer_kwargs}}
        return self.but(f"{self.name}, fused Adam", policy_kwargs=self.arguments.get("policy_kwargs", {}) | more)

    def sbx(self, other: str = "") -> list["Arm"]:
        return [self.but(f"SBX {other}".strip(), other or self.cls.__name__)] if importlib.util.find_spec("sbx") else []


class Frames(gym.Env):
    """Random images of Atari's size, which cost next to nothing."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)

    def __init__(self, render_mode: None = None) -> None:
        pass

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict]:
        super().reset(**kwargs)
        return self.step(0)[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8), self.np_random.random(), False, False, {}


class Costs(NamedTuple):
    seconds: np.ndarray  # (repeats * turns,), of processor time
    peak_mb: np.ndarray  # (repeats,), of the whole process, without what is stored
    added_mb: np.ndarray  # the same, above what the process had before it built the model
    stored_mb: float  # forward messages, or the ensemble


def network(width: int, **arguments: Any) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": [width, width], **arguments}}


def table_6(name: str, cls: Any, file: str) -> Arm:
    """Acrobot's entry, at the final rate of exploration, as for most of its run."""
    entry = yaml.safe_load(hyperparams_path(file).read_text())["Acrobot-v1"]
    del entry["policy"], entry["n_timesteps"]
    return Arm(
        name, cls, "Acrobot-v1", 200, entry | network(256) | {"exploration_initial_eps": entry["exploration_final_eps"]}
    )


def kalman() -> Arm:
    """With the class's default temperature, and the stock arm's interval for the target network, which is its default too."""
    entry = table_6("LKTDDQN", LKTDDQN, "lktd_dqn")
    return entry.but("LKTDDQN", method="kalman", temperature=None, alpha=None, inner_steps=None, target_update_interval=250)


def comparisons() -> dict[str, list[Arm]]:
    """The first arm of each is the parent."""
    ppo, a2c = Arm("PPO", PPO, "HalfCheetah-v5", 2048, {}), Arm("A2C", A2C, "HalfCheetah-v5", 500, {})
    humanoid = Arm("PPO", PPO, "Humanoid-v5", 2048, network(256) | {"batch_size": 256})
    sac, adam = Arm("SAC", SAC, "HalfCheetah-v5", 40, {}), table_6("DQN with Adam", DQN, "dqn_adam")
    td3 = sac.but("TD3", TD3)
    noisy = td3.but("TD3", action_noise=NormalActionNoise(np.zeros(6), np.full(6, 0.1)))
    images = Arm(
        "DQN with Adam", DQN, Frames, 24, {"policy": "CnnPolicy", "buffer_size": 1000, "exploration_initial_eps": 0.05}
    )
    return {
        "PPO, HalfCheetah-v5": [
            ppo,
            ppo.but("CoherentPPO", CoherentPPO),
            ppo.fused(eps=1e-5),
            ppo.but("gSDE", use_sde=True),
            *ppo.sbx(),
        ],
        "PPO, Humanoid-v5": [humanoid, humanoid.but("CoherentPPO", CoherentPPO), humanoid.fused(eps=1e-5), *humanoid.sbx()],
        "A2C, HalfCheetah-v5": [a2c, a2c.but("CoherentA2C", CoherentA2C)],
        "SAC, HalfCheetah-v5": [
            sac,
            sac.but("CoherentSAC", CoherentSAC),
            sac.but("CoherentDDPG", CoherentDDPG),
            sac.fused(),
            *sac.sbx(),
            *sac.sbx("CrossQ"),
        ],
        **{
            f"SAC, {env}": [sac._replace(env=env), sac._replace(env=env).but("CoherentDDPG", CoherentDDPG)]
            for env in ("Hopper-v5", "Walker2d-v5", "Ant-v5")
        },
        "TD3, HalfCheetah-v5": [noisy, td3.but("CoherentTD3", CoherentTD3), noisy.fused(), *noisy.sbx()],
        "TQC, HalfCheetah-v5": [sac.but("TQC", TQC, 20), sac.but("CoherentTQC", CoherentTQC, 20)],
        "DQN with Adam, Acrobot-v1": [
            adam,
            kalman(),
            kalman().but("LKTDSARSA", LKTDSARSA),
            kalman().but("LKTDDQN with a temperature", temperature=0.01),
            adam.but("DQN with LKTD", **network(256, optimizer_class=LKTD)),
            table_6("Algorithm 2", LKTDDQN, "lktd_dqn"),
            table_6("Algorithm 2", LKTDDQN, "lktd_dqn").but("Algorithm 2 with K = 3", inner_steps=3),
            adam.fused(),
        ],
        "DQN with Adam, 84 x 84 images": [images, images.but("DQN with LKTD", policy_kwargs={"optimizer_class": LKTD})],
    }


def growths() -> dict[str, list[Arm]]:
    """The first arm of each is the base, and each other has ten times as much of one thing. Turns have as many updates."""
    ppo = Arm("", CoherentPPO, "HalfCheetah-v5", 2048, {"n_epochs": 1})
    exact, sac, lktd = (
        ppo.but("", sequence_length=None),
        Arm("", CoherentSAC, "HalfCheetah-v5", 10, {}),
        kalman().but("", steps=40),
    )
    augmented = lktd.but("", method="augmented")
    return {
        "CoherentPPO": [
            ppo,
            ppo.but("rollout", steps=20_480, n_steps=20_480),
            ppo.but("rollout and block", steps=20_480, n_steps=20_480, sequence_length=320, batch_size=640),
            ppo.but("environments", steps=20_480, n_envs=10),
            ppo.but("batch", batch_size=640),
            ppo.but("parameters", **network(220)),
        ],
        "CoherentPPO, sequence_length=None": [exact, exact.but("rollout", steps=20_480, n_steps=20_480)],
        "CoherentSAC": [
            sac,
            sac.but("environments", steps=100, n_envs=10),
            sac.but("batch", batch_size=2560),
            sac.but("parameters", **network(840)),
        ],
        "LKTDDQN": [
            lktd,
            lktd.but("environments", steps=400, n_envs=10, gradient_steps=4),
            lktd.but("batch", batch_size=640),
            lktd.but("parameters", **network(820)),
        ],
        "LKTDDQN, Algorithm 2": [augmented, augmented.but("batch", batch_size=640)],
    }


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def stored_bytes(model: Any) -> int:
    messages = getattr(getattr(model, "rollout_buffer", None), "messages", None)
    return sum(part.nbytes for part in messages or getattr(getattr(model, "ensemble", None), "members", ()))


def train_in_turns(arm: Arm, seed: int, pipe: Connection) -> None:
    """Answer each request with the time of one turn, the peak memory so far, and the bytes that are stored."""
    idle = peak_bytes()
    model = arm.build(seed, "cpu")
    model.learn(getattr(model, "learning_starts", 0) + 4)  # to warm up
    pipe.send("ready")
    while pipe.recv():
        started = time.process_time()
        model.learn(arm.steps, reset_num_timesteps=False)
        seconds = time.process_time() - started
        stored = stored_bytes(model)
        pipe.send((seconds, peak_bytes() - stored, peak_bytes() - stored - idle, stored))


def measure(arms: list[Arm], repeats: int, turns: int) -> list[Costs]:
    context, answers = multiprocessing.get_context("fork"), np.zeros((len(arms), repeats, turns, 4))
    for seed in range(repeats):
        with contextlib.ExitStack() as stack:
            pipes = []
            for arm in arms:
                ours, theirs = context.Pipe()
                process = context.Process(target=train_in_turns, args=(arm, seed, theirs))
                process.start()
                theirs.close()
                stack.callback(process.kill)
                pipes.append(ours)
                ours.recv()
            for turn in range(turns):
                for index in np.roll(np.arange(len(arms)), turn):
                    pipes[index].send(True)
                    answers[index, seed, turn] = pipes[index].recv()
    return [
        Costs(arm[..., 0].ravel(), arm[:, -1, 1] / 2**20, arm[:, -1, 2] / 2**20, arm[..., 3].max() / 2**20) for arm in answers
    ]


def spread(ratios: np.ndarray) -> str:
    lower, median, upper = np.quantile(ratios, [0.25, 0.5, 0.75])
    return f"{median:.2f} ({lower:.2f} to {upper:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--repeats", type=int, default=2, help="new processes, with the seeds 0, 1, ...")
    parser.add_argument("--turns", type=int, default=4, help="timed turns of each process")
    args = parser.parse_args()
    if min(args.repeats, args.turns) < 1:
        parser.error("--repeats and --turns must be 1 or more")

    th.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # JAX has a thread for each core that it may use.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    th.optim.Adam([th.zeros(1)])  # It imports much of torch on first use, which each process would repeat.
    rows = []
    for title, (base, *others) in (growths() if args.growth else comparisons()).items():
        if others := [arm for arm in others if any(word in f"{title} {arm.name}" for word in args.only)]:
            first, *rest = measure([base, *others], args.repeats, args.turns)
            for arm, costs in zip(others, rest, strict=True):
                ratios = spread(costs.seconds / first.seconds), spread(costs.peak_mb / first.peak_mb)
                stored = f"{first.stored_mb:.1f} to {costs.stored_mb:.1f}" if args.growth else f"{costs.stored_mb:.1f}"
                rows.append(
                    [
                        title,
                        arm.name,
                        *ratios,
                        f"{first.added_mb.mean():.0f} to {costs.added_mb.mean():.0f}",
                        stored,
                        f"{1e6 * np.median(first.seconds) / base.steps:,.0f}",
                    ]
                )
    names = ["Class", "Ten times the"] if args.growth else ["Beside", "Class"]
    print_table([*names, "Time", "Peak memory", "MB above the imports", "Stored MB", "µs a step of the first"], rows)


if __name__ == "__main__":
    main()
