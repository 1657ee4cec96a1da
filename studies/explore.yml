# Rewards that take a long search, with SB3's defaults and normalisation. Run it from the repository's root.
gym_packages: studies.sparse_pendulum
environments:
  MountainCarContinuous-v0: {steps: 5e4, scale: [0, 100]}
  SparsePendulum-v0: {steps: 1.2e5, scale: [0, 160]}
seeds: 401-405
eval_freq: 10000
eval_episodes: 5
arms:
  PPO:
    algo: ppo
    entry: default
    params: &shared {normalize: true, policy_kwargs: "dict(optimizer_kwargs=dict(eps=1e-5, fused=True))"}
  gSDE:  # The peers have the settings of one_word.yml.
    algo: ppo
    entry: default
    params:
      normalize: true
      use_sde: true
      sde_sample_freq: 4
      policy_kwargs: "dict(log_std_init=-1, optimizer_kwargs=dict(eps=1e-5, fused=True))"
  Coloured noise:
    algo: ppo
    entry: default
    params:
      normalize: true
      policy: studies.coloured_noise.ColouredPolicy
      policy_kwargs: "dict(log_std_init=0.5, optimizer_kwargs=dict(eps=1e-5, fused=True))"
  CoherentPPO: {algo: coherent_ppo, entry: default, params: *shared}
