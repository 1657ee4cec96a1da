# The LKTD columns of Table 6 in "A Sampling Framework for Value-Based Reinforcement Learning", with its Algorithm 2.
# A value with no comment is the paper's. The others are marked:
#   corrected  the paper's value cannot be what was run
#   open       the paper gives none
# The open values were screened on seeds 1 to 4: 17 settings on MountainCar, and 3 each on CartPole and Acrobot.
# Inner step k is a gradient step of size learning_rate / (2 alpha k^inner_decay). With `alpha` 0.5 and one inner step,
# some runs on CartPole and Acrobot diverge.
# dqn_adam.yml has the Adam columns, and docs/results.md the figures. lktd_dqn_tuned.yml learns better, in less time.

# Not in the paper: the class defaults
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# Not in the paper, and not tuned: RL Zoo's settings for dqn, with the Kalman method
atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  learning_rate: !!float 1e-4
  buffer_size: 100000
  batch_size: 32
  learning_starts: 100000
  target_update_interval: 1000
  td_error_std: 0.2
  exploration_final_eps: 0.01

CartPole-v1:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  method: augmented
  learning_rate: !!float 2.5e-5
  temperature: 0.01
  prior_std: 5
  td_error_std: 1
  target_update_interval: 1
  gamma: 0.99
  n_timesteps: !!float 5e4
  batch_size: 64
  learning_starts: 1000  # corrected: the table's 1e5 is longer than the run. This is RL Zoo's value
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  buffer_size: 10000  # open
  alpha: 0.9  # open
  inner_steps: 5  # open
  inner_decay: 0  # open

MountainCar-v0:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  method: augmented
  learning_rate: !!float 1e-4
  temperature: 0.01
  prior_std: 5
  td_error_std: 1
  target_update_interval: 1
  gamma: 0.98
  n_timesteps: !!float 2e5
  batch_size: 64
  learning_starts: 1000
  train_freq: 16
  gradient_steps: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.07
  buffer_size: 50000  # open
  alpha: 0.2  # open
  inner_steps: 5  # open
  inner_decay: 1  # open

LunarLander-v3:  # corrected: gymnasium has removed the table's -v2
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  method: augmented
  learning_rate: !!float 5e-6
  temperature: 0.01
  prior_std: 20
  td_error_std: 1
  target_update_interval: 1
  gamma: 0.99
  n_timesteps: !!float 1.2e5
  batch_size: 64
  learning_starts: 0
  train_freq: 4
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.25
  buffer_size: 50000  # open: RL Zoo's value
  alpha: 0.3  # open
  inner_steps: 3  # open
  inner_decay: 0  # open

Acrobot-v1:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  method: augmented
  learning_rate: !!float 5e-5
  temperature: 0.01
  prior_std: 5
  td_error_std: 1
  target_update_interval: 1
  gamma: 0.99
  n_timesteps: !!float 1e5
  batch_size: 64
  learning_starts: 0
  train_freq: 4
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  buffer_size: 50000  # open: RL Zoo's value
  alpha: 0.9  # open
  inner_steps: 1  # open
  inner_decay: 0  # open
