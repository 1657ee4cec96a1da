# Two tuned entries on further seeds, because results on those of table6.yml had a part in their choice.
environments:
  LunarLander-v3: {steps: 1.2e5, scale: [-200, 250]}
  Acrobot-v1: {steps: 1e5, scale: [-500, -75]}
seeds: 306-310
arms:
  LKTD, tuned: {algo: lktd_dqn, config: lktd_dqn_tuned.yml}
