# One word changed. The arms share SB3's defaults, but for networks of 64 x 64, which are three times as fast.
environments:  # A scale starts at the untrained score, from studies/untrained.py.
  Pendulum-v1: {steps: 8e3, scale: [-1355, -150]}
  Hopper-v5: {steps: 2e4, scale: [33, 3000]}
seeds: 401-405
eval_freq: 2000
eval_episodes: 3
baseline: SAC
arms:
  SAC:
    algo: sac
    entry: default
    params: &small {policy_kwargs: "dict(net_arch=[64, 64], optimizer_kwargs=dict(fused=True))"}
  CoherentSAC: {algo: coherent_sac, entry: default, params: *small}
