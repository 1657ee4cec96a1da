# Settings for lktd_dqn that are tuned and not the paper's:
#   python -m rl_zoo3.train --algo lktd_dqn --env LunarLander-v3 --conf-file hyperparams/lktd_dqn_tuned.yml
# docs/results.md has the figures, and docs/escape.md those of the indoor escape task.

# not tuned: the class defaults
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# tuned for reward, at the step counts of the paper's Table 6. The falling step size keeps a policy once it is found,
# and the temperature is too low for intervals
CartPole-v1: &classic
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  n_timesteps: !!float 5e4
  normalize: "dict(norm_obs=True, norm_reward=False)"
  n_envs: 4
  train_freq: 1
  batch_size: 64
  learning_starts: 1000
  buffer_size: 200000
  gamma: 0.99
  n_steps: 10
  target_update_interval: 100
  exploration_fraction: 0.1
  exploration_final_eps: 0.05
  learning_rate: lin_1e-3
  temperature: !!float 1e-4
  td_error_std: 2

# tuned likewise. Random actions never reach the goal; a higher temperature and a slow target network find it
MountainCar-v0:
  <<: *classic
  policy_kwargs: "dict(net_arch=[64, 64])"
  n_timesteps: !!float 2e5
  n_steps: 5
  target_update_interval: 300
  exploration_fraction: 0.01
  temperature: !!float 3e-3
  td_error_std: 0.4

# tuned likewise. A crash costs 100, so a `td_error_std` of 1 or less is unstable
LunarLander-v3:
  <<: *classic
  n_timesteps: !!float 1.2e5
  gradient_steps: 2
  batch_size: 128
  buffer_size: 50000
  n_steps: 5
  exploration_final_eps: 0.1
  temperature: !!float 1e-5
  td_error_std: 4

# tuned likewise. With normalised observations, or the longer random play of CartPole's entry, a run may never reach the goal
Acrobot-v1:
  <<: *classic
  n_timesteps: !!float 1e5
  normalize: false
  n_steps: 3
  target_update_interval: 50
  exploration_fraction: 0.01
  temperature: !!float 1e-3
  td_error_std: 1.2

# tuned for the coverage and the width of its 95% intervals
sb3_coherent_lktd/IndoorEscape-v0:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[32, 32])"
  n_timesteps: !!float 1.5e5
  n_envs: 10
  train_freq: 5
  gradient_steps: 4
  batch_size: 64
  learning_starts: 1000
  buffer_size: 150000
  gamma: 0.9
  target_update_interval: 50
  exploration_initial_eps: 1
  exploration_final_eps: 0.5
  ensemble_size: 1000
  ensemble_interval: 6
  learning_rate: !!float 1.2e-3
  temperature: 0.003
  prior_std: 5
  td_error_std: 0.6
