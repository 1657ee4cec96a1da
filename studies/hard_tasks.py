"""Train CoherentDDPG on seven hard tasks that had no part in its defaults, and set it beside published figures.

python -m studies.hard_tasks   # runs what results/hard_tasks.jsonl lacks, and writes hard_tasks.md

It needs the `dmc` and `mujoco` extras, and `pip install --no-deps metaworld`.
"""

from typing import Any

import gymnasium as gym
import pandas as pd
from rl_zoo3.wrappers import FrameSkip

from sb3_coherent_lktd import CoherentDDPG
from studies.measuring import Measurement, table
from studies.training import learning_curve, make_task

#: For each task its steps, and the peers' mean returns after 100,000 frames, from their authors' result files. SAC's are from
#: those of SimbaV2 and of Simba. The peers ran Humanoid-v4.
BODIES = {
    "Humanoid-v5": (100_000, {"SAC": 632, "MR.Q": 522, "SimbaV2": 1329, "XQC": 3265}),
    "dog-stand": (50_000, {"SAC": 31, "MR.Q": 230, "SimbaV2": 453, "XQC": 611}),
}
#: The first five of BRO's Meta-World tasks in the alphabet, with the peers' success rates after 100,000 frames. SAC's are from
#: the result files of TD-MPC2. The peers ran version 2 of the tasks, and BRO acts in every frame.
HANDS = {
    "assembly": {"SAC": 0.0, "TD-MPC2": 0.033, "BRO": 0.04},
    "basketball": {"SAC": 0.0, "TD-MPC2": 0.2, "BRO": 0.02},
    "button-press": {"SAC": 0.1, "TD-MPC2": 0.267, "BRO": 0.92},
    "coffee-pull": {"SAC": 0.0, "TD-MPC2": 0.367, "BRO": 0.08},
    "coffee-push": {"SAC": 0.133, "TD-MPC2": 0.467, "BRO": 0.4},
}
SEED, HAND_STEPS, HAND_EPISODE, HAND_EPISODES = 801, 50_000, 100, 20


def body(task: str, seed: int) -> list[dict[str, Any]]:
    model = CoherentDDPG("MlpPolicy", make_task(task), seed=seed, device="cpu")
    return learning_curve(model, task, seed, {BODIES[task][0]: 10})


def _meta_world(task: str, seed: int) -> gym.Env[Any, Any]:
    env: Any = gym.make("metaworld:Meta-World/goal_observable", env_name=f"{task}-v3", seed=seed, disable_env_checker=True)
    # Otherwise every episode has the same goal, and the objects start in the same places.
    env.unwrapped._freeze_rand_vec, env.unwrapped.seeded_rand_vec = False, True
    env.unwrapped.seed(seed)
    return gym.wrappers.TimeLimit(FrameSkip(env, 2), HAND_EPISODE)


def hand(task: str, seed: int) -> dict[str, float]:
    model = CoherentDDPG("MlpPolicy", _meta_world(task, seed), seed=seed, device="cpu").learn(HAND_STEPS)
    env, successes = _meta_world(task, seed + 10_000), 0.0
    for _ in range(HAND_EPISODES):
        state, info = env.reset()
        for _ in range(HAND_EPISODE):
            state, *_, info = env.step(model.predict(state, deterministic=True)[0])
        successes += info["success"]
    return {"success": successes / HAND_EPISODES}


def _beside(ours: pd.Series, peers: dict[str, dict[str, Any]]) -> pd.DataFrame:
    return pd.concat([ours.rename("Ours"), pd.DataFrame.from_dict(peers, "index")], axis=1).rename_axis("task")


def report(study: Measurement) -> str:
    bodies = _beside(study.frame(body).set_index("task")["return"], {task: peers for task, (_, peers) in BODIES.items()})
    hands = _beside(study.frame(hand).set_index("task")["success"], HANDS)
    hands.loc["Mean"] = hands.mean()
    return (
        f"# Hard tasks\n\nFrom `python -m studies.hard_tasks`, after 100,000 frames, with the seed {SEED}. The peers' figures "
        f"are published ones, and were not run here. The mean return of ten episodes:\n\n{table(bodies)}\n\n"
        f"On Meta-World, the share of {HAND_EPISODES} episodes of {2 * HAND_EPISODE} frames that end in success:\n\n"
        f"{table(hands)}\n"
    )


CASES = [(measure, {"task": task, "seed": SEED}) for measure, tasks in ((body, BODIES), (hand, HANDS)) for task in tasks]
STUDY = Measurement("hard_tasks", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
