import re
from pathlib import Path

import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from examples.shop import shop_table
from sb3_coherent_lktd.offline.training import OfflineAlgorithm

ROOT = Path(__file__).parents[1]
#: The examples of the other two pages are fragments, or start the Zoo.
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.stem not in ("departures", "zoo")]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.stem
)
@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_the_examples_run(page, tmp_path, monkeypatch):
    def learn_briefly(self, total_timesteps, **kwargs):
        self.n_steps = self.rollout_buffer.buffer_size = 64
        return learn(self, 1, **kwargs)

    def learn_off_policy_briefly(self, total_timesteps, *args, **kwargs):
        return learn_off_policy(self, self.learning_starts + (200 if isinstance(self, DQN) else 2), *args, **kwargs)

    learn_offline = OfflineAlgorithm.learn_offline
    monkeypatch.setattr(OfflineAlgorithm, "learn_offline", lambda self, *_, **options: learn_offline(self, 60, **options))
    learn, learn_off_policy = OnPolicyAlgorithm.learn, OffPolicyAlgorithm.learn
    monkeypatch.setattr(OffPolicyAlgorithm, "learn", learn_off_policy_briefly)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(OnPolicyAlgorithm, "learn", learn_briefly)
    monkeypatch.chdir(tmp_path)
    shop_table(6, 30).to_csv("shop.csv", index=False)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in ["".join(examples)] if page.stem == "tutorial" else examples:  # Its blocks build on each other.
        names = {}
        exec(example, names)
        assert names["model"].num_timesteps > 0


def test_the_map_of_the_papers_names_code_and_tests_that_exist():
    rows = re.findall(r"`(\S+)::(\w+)` \| `(\S+)::(\w+)`", (ROOT / "docs/equations.md").read_text(encoding="utf-8"))
    assert len(rows) == 18
    for module, name, test_file, test in rows:
        assert re.search(rf"(def|class) {name}\b", (ROOT / "sb3_coherent_lktd" / module).read_text(encoding="utf-8")), name
        assert f"def {test}(" in (ROOT / "tests" / test_file).read_text(encoding="utf-8"), test


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/**/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!https:)(\S+?)\)", page.read_text(encoding="utf-8"))
    ]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)
