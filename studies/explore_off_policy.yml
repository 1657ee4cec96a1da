# A reward that takes a long search, with the settings of one_word_td3.yml and one_word_sac.yml.
environments:
  MountainCarContinuous-v0: {steps: 3e4, scale: [0, 100]}
seeds: 401-405
eval_freq: 2000
eval_episodes: 3
arms:
  TD3:  # with Gaussian noise of 0.1
    algo: td3
    entry: default
    params: &small {policy_kwargs: "dict(net_arch=[64, 64], optimizer_kwargs=dict(fused=True))"}
  CoherentTD3: {algo: coherent_td3, entry: default, params: *small}
  CoherentTD3, default network: {algo: coherent_td3, entry: default}
  SAC, pink noise: {algo: sac, entry: default, params: {<<: *small, policy: studies.coloured_noise.PinkPolicy}}
  CoherentSAC: {algo: coherent_sac, entry: default, params: *small}
