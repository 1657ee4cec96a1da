# FetchReach with HER. TQC has RL Zoo's tuned entry. Run it from the repository's root.
environments:
  FetchReachSparse-v0: {steps: 5e3, scale: [-50, -2]}
seeds: 701-705
eval_freq: 500
eval_episodes: 5
gym_packages: [studies.other_suites]
arms:
  TQC, RL Zoo: {algo: tqc, entry: FetchReach-v1}
  CoherentDDPG: {algo: coherent_ddpg, entry: FetchReach-v4}
