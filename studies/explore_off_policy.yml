# CoherentTD3 on a reward that takes a long search.
environments:
  MountainCarContinuous-v0: {steps: 3e4, scale: [0, 100]}
seeds: 401-405
eval_freq: 2000
eval_episodes: 3
arms:
  CoherentTD3:  # with the networks of one_word_td3.yml
    algo: coherent_td3
    entry: default
    params: {policy_kwargs: "dict(net_arch=[64, 64], optimizer_kwargs=dict(fused=True))"}
  CoherentTD3, default network: {algo: coherent_td3, entry: default}
