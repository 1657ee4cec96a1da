"""Time a step of training on a GPU, and on one thread of the same machine's processor.

python -m benchmarks.devices
"""

import time

import numpy as np
import torch as th
from stable_baselines3 import DQN, PPO, SAC

from benchmarks.classes import Arm, Frames
from sb3_coherent_lktd import LKTD, LKTDDQN, CoherentDDPG, CoherentDQN, CoherentPPO, CoherentSAC
from studies.measuring import print_table

TURNS = 5


def arms() -> list[Arm]:
    """They have their classes' defaults, but for a short warm-up and the final rate of exploration."""
    ppo, sac = Arm("PPO", PPO, "Pendulum-v1", 512, {"n_steps": 512}), Arm("SAC", SAC, "Pendulum-v1", 40, {})
    found = [ppo, ppo.but("CoherentPPO", CoherentPPO), sac, sac.but("CoherentSAC", CoherentSAC)]
    found.append(sac.but("CoherentDDPG", CoherentDDPG, learning_starts=100))
    images = Arm("", None, Frames, 24, {"policy": "CnnPolicy", "buffer_size": 1000})
    for task in Arm("", None, "Acrobot-v1", 200, {}), images:
        dqn = task.but("DQN", DQN, exploration_initial_eps=0.05)
        found += [dqn, dqn.but("DQN with LKTD", policy_kwargs={"optimizer_class": LKTD}), dqn.but("LKTDDQN", LKTDDQN)]
        found.append(task.but("CoherentDQN", CoherentDQN, learning_starts=100))
    return found


def milliseconds(arm: Arm, device: str) -> float:
    """Return the median time of a step, on the clock."""
    model = arm.build(0, device)
    model.learn(getattr(model, "learning_starts", 0) + arm.steps)  # to warm up
    moments = [time.perf_counter()]
    for _ in range(TURNS):
        model.learn(arm.steps, reset_num_timesteps=False)
        th.cuda.synchronize()
        moments.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(moments))) / arm.steps


def main() -> None:
    if not th.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    th.set_num_threads(1)
    rows = []
    for arm in arms():
        task = arm.env if isinstance(arm.env, str) else "84 x 84 images"
        rows.append([task, arm.name, *(f"{milliseconds(arm, device):.2f}" for device in ("cpu", "cuda"))])
    print_table(["Task", "Class", "ms a step, one thread", f"ms a step, {th.cuda.get_device_name()}"], rows)


if __name__ == "__main__":
    main()
