site_name: sb3-coherent-lktd
site_dir: build/site
use_directory_urls: false
theme: readthedocs
hooks: [docs/site_files.py]
not_in_nav: results/
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {docstring_style: sphinx, show_submodules: false, show_source: false, inherited_members: true, filters: ["!^_"]}
nav:
  - README.md
  - docs/tutorial.md
  - Algorithms: [docs/ddpg.md, docs/dqn.md, docs/ppo.md, docs/a2c.md, docs/sac.md, docs/tqc.md, docs/td3.md, docs/lktd_dqn.md, docs/lktd_sarsa.md]
  - Guides:
      - docs/exploration.md
      - docs/lktd.md
      - docs/uncertainty.md
      - docs/actions.md
      - docs/takeover.md
      - docs/tables.md
      - docs/table_analysis.md
      - docs/offline.md
      - docs/zoo.md
      - docs/studies.md
      - docs/saving.md
      - docs/subclassing.md
  - Evidence:
      - docs/results.md
      - docs/results_exploration.md
      - docs/results_agents.md
      - docs/results_actions.md
      - docs/results_intervals.md
      - docs/results_logs.md
      - docs/results_lktd.md
      - docs/results_cost.md
      - docs/escape.md
      - docs/equations.md
      - docs/departures.md
  - About: [docs/glossary.md, docs/reference.md, docs/architecture.md, CHANGELOG.md]
