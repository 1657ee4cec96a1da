# One word changed: on each task the arms share a config, and differ only in the class or its noise.
# Run it from the repository's root. The coloured noise needs pink-noise-rl.
# Each peer has one setting for all tasks: the best of five for gSDE and of three for coloured noise, on Pendulum, Hopper and
# the swing-up with seed 1.
environments:  # A scale starts at the untrained score, from studies/untrained.py.
  CartPole-v1: {steps: 5e4, scale: [50, 500]}
  Acrobot-v1: {steps: 1e5, scale: [-417, -80]}
  LunarLander-v3: {steps: 6e4, scale: [-556, 200]}
  Pendulum-v1: {steps: 8e4, scale: [-1307, -150]}
  InvertedDoublePendulum-v5: {steps: 5e4, scale: [82, 9000]}
  Hopper-v5: {steps: 8e4, scale: [141, 3000]}
  Walker2d-v5: {steps: 5e4, scale: [110, 3000]}
  HalfCheetah-v5: {steps: 5e4, scale: [0, 3000]}
seeds: 401-405
eval_freq: 10000
eval_episodes: 5
baseline: PPO
arms:
  PPO:
    algo: ppo
    params: &fused {policy_kwargs: "dict(optimizer_kwargs=dict(eps=1e-5, fused=True))"}  # the same steps, but sooner
    on: &configs  # RL Zoo's entry, or SB3's defaults
      Pendulum-v1: {without: [use_sde, sde_sample_freq]}
      LunarLander-v3: {entry: default, params: {normalize: true}}
      InvertedDoublePendulum-v5: {entry: default}
      Hopper-v5: {entry: default}
      Walker2d-v5: &normalized {entry: default, params: {normalize: true}}
      HalfCheetah-v5: *normalized
  gSDE:
    algo: ppo
    params:
      use_sde: true
      sde_sample_freq: 4
      policy_kwargs: "dict(log_std_init=-1, optimizer_kwargs=dict(eps=1e-5, fused=True))"
    on:
      <<: *configs
      Pendulum-v1: {}
      # The peers need continuous actions. Elsewhere they are PPO.
      CartPole-v1: &stock {without: [use_sde, sde_sample_freq], params: *fused}
      Acrobot-v1: *stock
      LunarLander-v3: {entry: default, without: [use_sde, sde_sample_freq], params: {<<: *fused, normalize: true}}
  Coloured noise:
    algo: ppo
    params:
      policy: studies.coloured_noise.ColouredPolicy
      policy_kwargs: "dict(log_std_init=0.5, optimizer_kwargs=dict(eps=1e-5, fused=True))"
    on:
      <<: *configs
      CartPole-v1: &plain {params: {<<: *fused, policy: MlpPolicy}}
      Acrobot-v1: *plain
      LunarLander-v3: {entry: default, params: {<<: *fused, policy: MlpPolicy, normalize: true}}
  CoherentPPO:
    algo: coherent_ppo
    config: ppo.yml
    params: *fused
    on: *configs
