# dm_control's sparse swing-up. The defaults were tried on it, with other seeds. Run it from the repository's root.
environments:
  CartpoleSwingupSparse-v0: {steps: 1e5, scale: [0, 800]}
seeds: 701-705
eval_freq: 10000
eval_episodes: 2
gym_packages: [studies.other_suites]
arms:
  CoherentDDPG: {algo: coherent_ddpg}
