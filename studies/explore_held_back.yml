# Two sparse tasks of dm_control on which no default was chosen, with the arms of explore.yml. Run it from the repository's root.
gym_packages: studies.other_suites
environments:
  BallInCup-v0: {steps: 8e4, scale: [0, 1000]}
  SparseReacher-v0: {steps: 8e4, scale: [0, 1000]}
seeds: 401-405
eval_freq: 20000
eval_episodes: 5
arms:
  Coloured noise:
    algo: ppo
    entry: default
    params:
      normalize: true
      policy: studies.coloured_noise.ColouredPolicy
      policy_kwargs: "dict(log_std_init=0.5, optimizer_kwargs=dict(eps=1e-5, fused=True))"
  CoherentPPO:
    algo: coherent_ppo
    entry: default
    params: {normalize: true, policy_kwargs: "dict(optimizer_kwargs=dict(eps=1e-5, fused=True))"}
