# SARSA values the behaviour policy, so its buffer should hold recent transitions only.
# docs/results.md has the figures of the entries that are marked as tuned.

# not tuned
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  buffer_size: 10000

# not tuned
atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  learning_rate: !!float 1e-4
  buffer_size: 10000
  batch_size: 32
  learning_starts: 10000
  target_update_interval: 1000
  td_error_std: 0.2
  exploration_final_eps: 0.01

# tuned
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  buffer_size: 10000
  td_error_std: 1

# The recipe of section 4.1 of "A Sampling Framework for Value-Based Reinforcement Learning". "open": it gives none.
sb3_coherent_lktd/IndoorEscape-v0:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[16, 16, 16])"
  n_timesteps: !!float 1.5e5  # about its 10,000 episodes
  n_envs: 10  # open
  train_freq: 5  # 50 interactions in all
  gradient_steps: 5
  batch_size: 250
  learning_starts: 250  # open
  buffer_size: 10000  # open
  gamma: 0.9
  semi_gradient: false
  exploration_initial_eps: 0.1
  exploration_final_eps: 0.1
  action_inverse_temperature: 5
  ensemble_size: 1000
  ensemble_interval: 1
  learning_rate: !!float 1e-4
  method: augmented
  temperature: 1
  prior_std: 5
  td_error_std: 1
  alpha: 0.9  # open
  inner_steps: 1  # open
