"""Does `improve` show the gains that are there, and no others? The tables are those of studies/table_kinds.py.

    python -m studies.tables --jobs 1

`analysis` runs the analysis alone on 40 tables of each kind. `command` runs the whole command, network and all, on one.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, improve, read_log
from sb3_coherent_lktd.tables.analysis.crossfit import analyse
from studies import table_kinds
from studies.measuring import Measurement, table
from studies.table_kinds import GAMMA

#: The analysis was tuned on seeds below 2,000.
FIRST_SEED, TABLES = 5000, 40
USUAL, ONE, MANY = (60, 80), (1, 1000), (200, 12)
SHAPES = {
    "wander": [(3, 80), (15, 80), (57, 80), ONE],
    "paid_later": [USUAL, ONE, MANY],
    "big_stores": [USUAL, (2, 500), MANY],
    "trend": [USUAL, ONE],
    "season": [(3, 80), ONE],
    "filled_in_later": [(15, 80)],
    "long_jobs": [USUAL, ONE],
    "rare_loss": [USUAL, (3, 80)],
    "wear": [ONE, MANY],
    "hunch": [(15, 80)],
    "price": [(15, 80)],
    "catching_up": [ONE, MANY],
    "own_trends": [(15, 80), MANY],
    "borrowed": [(15, 80), MANY],
}


def _made(kind, real, episodes, length, seed):
    return getattr(table_kinds, kind)(np.random.default_rng(seed), real, (episodes, length))


def analysis(kind, real, episodes, length):
    found = []
    for seed in range(FIRST_SEED, FIRST_SEED + TABLES):
        known = _made(kind, real, episodes, length, seed)
        log, started = read_log(known.table, **known.roles, last_row="continues"), time.process_time()
        result = analyse(log, GAMMA, seed)
        seconds, states = time.process_time() - started, result.specification.equation.decisions.states
        truth = known.gain(log.table.iloc[log.rows], log.schema.decode_actions(result.rule(states))["action"].to_numpy())
        outcome = {"shown": int(result.is_shown), "sound": int(result.is_sound), "seconds": seconds}
        found.append(
            {"truth": truth, "estimate": result.gain.mean, "lower": result.gain.lower, "upper": result.gain.upper} | outcome
        )
    return found


def _arguments(folder, roles):
    flags = [word for role, names in roles.items() for word in (f"--{role}", *np.atleast_1d(names).tolist())]
    return [f"{folder}/table.csv", *flags, "--last-row", "continues", "--out", folder]


def _true_gain(known, model):
    is_decision = known.table.duplicated("store", keep="last").to_numpy()
    return known.gain(known.table[is_decision], model.predict_table(known.table)["action"].to_numpy()[is_decision])


def command(kind, real):
    known = _made(kind, real, *USUAL, FIRST_SEED)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        known.table.to_csv(f"{folder}/table.csv", index=False)
        improve.main(_arguments(folder, known.roles))
        result = json.loads(Path(folder, "result.json").read_text("utf-8"))
        model = (CoherentDDPG if kind == "price" else CoherentDQN).load(f"{folder}/policy.zip")
    shown = {"shown": "yes" if result["gain_is_shown"] else "no", "shortfall": result["imitation_shortfall"]}
    return shown | (result["gain"] or {}) | {"truth": _true_gain(known, model)}


def agent_alone(kind, real):
    """What `learn_offline` makes of the same table."""
    known = _made(kind, real, *USUAL, FIRST_SEED)
    model = CoherentDQN.from_transitions(read_log(known.table, **known.roles), gamma=GAMMA, seed=0).learn_offline()
    return {"truth": _true_gain(known, model)}


def cost(episodes, words):
    """Run the command in a process of its own, on a table with a further column of words."""
    known, rng = _made("big_stores", 1, episodes, 80, FIRST_SEED), np.random.default_rng(FIRST_SEED)
    known.table["item"] = np.char.add("catalogue item ", rng.integers(words, size=len(known.table)).astype(str))
    with tempfile.TemporaryDirectory() as folder:
        known.table.to_csv(path := Path(folder, "table.csv"), index=False)
        arguments = _arguments(folder, known.roles | {"observations": ["weather", "item"]})
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        child = subprocess.Popen(
            [sys.executable, "-m", improve.__name__, *arguments], stdout=subprocess.DEVNULL, env=environment
        )
        usage = os.wait4(child.pid, 0)[2]
        shown = json.loads(Path(folder, "result.json").read_text("utf-8"))["gain_is_shown"]
        sizes = {"rows": len(known.table), "file MB": path.stat().st_size / 1e6, "shown": "yes" if shown else "no"}
    return sizes | {"seconds": usage.ru_utime + usage.ru_stime, "peak MB": usage.ru_maxrss / 1024}


def report(study):
    runs = study.frame(analysis)
    runs["table"] = runs["kind"] + " " + runs["episodes"].astype(str) + "x" + runs["length"].astype(str)
    runs["covers"] = (
        ((runs["lower"] <= runs["truth"]) & (runs["truth"] <= runs["upper"])).where(runs["sound"] > 0).astype(float)
    )
    runs["failed"], runs["half"] = 1 - runs["sound"], (runs["upper"] - runs["lower"]) / 2
    none, real = (runs[runs["real"] == form].groupby("table", sort=False) for form in (0, 1))
    summary = {
        "false gains": none["shown"].sum(),
        "coverage, with no gain": none["covers"].mean(),
        "failed checks, with no gain": none["failed"].sum(),
        "real gains shown": real["shown"].sum(),
        "coverage, with a gain": real["covers"].mean(),
        "failed checks, with a gain": real["failed"].sum(),
        "true gain": real["truth"].mean(),
        "median half width": real["half"].median(),
        "seconds": real["seconds"].mean(),
    }
    return f"""# Gains on tables

`python -m studies.tables --jobs 1`, on one thread of an AMD EPYC. `studies/table_kinds.py` describes the kinds.

## The analysis

Each row has {TABLES} tables of episodes x rows in which no policy gains, and {TABLES} in which one does.
The seeds start at {FIRST_SEED}.
The true gain is that of the policy that was learned from the whole table, before a network imitates it. A table that fails a
check gets no interval, and the coverage is over the others.

{table(pd.DataFrame(summary).reindex(runs["table"].unique()))}

## The whole command

One table of {USUAL[0]}x{USUAL[1]} each. The truth is that of the saved policy. The shortfall is what imitation lost.

{table(study.frame(command).set_index("kind"))}

`learn_offline` alone, on the same table:

{table(study.frame(agent_alone).set_index("kind"))}

## Time and memory

The whole command in a new process, on `big_stores` with a further column of words.

{table(study.frame(cost).set_index("episodes"))}
"""


FORMS = [(kind, real, *shape) for kind, shapes in SHAPES.items() for shape in shapes for real in (0, 1)] + [
    ("the_shop", 1, *USUAL)
]
CASES = [(analysis, dict(zip(("kind", "real", "episodes", "length"), form, strict=True))) for form in FORMS]
CASES += [(command, {"kind": kind, "real": 1}) for kind in ("the_shop", "paid_later", "long_jobs", "price")]
CASES += [(command, {"kind": "big_stores", "real": 0}), (agent_alone, {"kind": "the_shop", "real": 1})]
CASES += [(cost, {"episodes": episodes, "words": 1000}) for episodes in (600, 6000)]
STUDY = Measurement("tables", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
