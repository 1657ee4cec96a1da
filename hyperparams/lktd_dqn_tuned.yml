# Settings for lktd_dqn that are tuned and not the paper's:
#   python -m rl_zoo3.train --algo lktd_dqn --env sb3_coherent_lktd/IndoorEscape-v0 --conf-file hyperparams/lktd_dqn_tuned.yml
# docs/uncertainty.md has the figures.

# not tuned: the class defaults
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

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
