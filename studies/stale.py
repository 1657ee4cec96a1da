"""List the stored results that other code than this checkout's has made, with the stamps of that code.

python -m studies.stale
"""

import json
from collections import Counter
from pathlib import Path

from sb3_coherent_lktd.compare.stamp import code_stamp
from studies.measuring import RESULTS, print_table


def stale(folder: Path) -> dict[str, Counter[str]]:
    """Count each file's runs by their stamp, if that is not today's."""
    found = {}
    for path in sorted(folder.rglob("*.jsonl")):
        stamps = (json.loads(line).get("code", "no stamp") for line in path.read_text().splitlines())
        if counts := Counter(stamp for stamp in stamps if stamp != code_stamp()):
            found[path.relative_to(folder).as_posix()] = counts
    return found


if __name__ == "__main__":
    print(f"This code is {code_stamp()}.\n")
    print_table(["File", "Runs", "Code"], ([name, runs.total(), ", ".join(runs)] for name, runs in stale(RESULTS).items()))
