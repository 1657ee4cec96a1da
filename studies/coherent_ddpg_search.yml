# Rewards that take a search. The defaults were tried on these tasks, with other seeds. Run it from the repository's root.
environments:
  MountainCarContinuous-v0: {steps: 8e3, scale: [0, 100]}
  SparsePendulum-v0: {steps: 8e3, scale: [0, 160]}
seeds: 801-805
eval_freq: 2000
eval_episodes: 3
gym_packages: [studies.sparse_pendulum]
arms:
  CoherentDDPG: {algo: coherent_ddpg}
