# One word changed: on each task the arms share a config, and differ only in the class or its noise.
environments:
  CartPole-v1: {steps: 5e4}
  Acrobot-v1: {steps: 1e5}
  LunarLander-v3: {steps: 6e4}
  Pendulum-v1: {steps: 8e4}
  InvertedDoublePendulum-v5: {steps: 5e4}
  Hopper-v5: {steps: 1e5}
  Walker2d-v5: {steps: 5e4}
  HalfCheetah-v5: {steps: 5e4}
seeds: 401-405
eval_freq: 10000
eval_episodes: 5
arms:
  PPO:
    algo: ppo
    on: &configs
      Pendulum-v1: {without: [use_sde, sde_sample_freq]}
      LunarLander-v3: {entry: default}
      InvertedDoublePendulum-v5: &normalized {entry: default, params: {normalize: true}}
      Hopper-v5: {entry: default}
      Walker2d-v5: *normalized
      HalfCheetah-v5: *normalized
