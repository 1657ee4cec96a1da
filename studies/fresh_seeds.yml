# The tuned Acrobot entry on further seeds, because two of table6.yml's had a part in its choice.
environments:
  Acrobot-v1: {steps: 1e5, scale: [-500, -75]}
seeds: 306-310
arms:
  LKTD, tuned: {algo: lktd_dqn, config: lktd_dqn_tuned.yml}
