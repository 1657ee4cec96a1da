# The Adam columns of Table 6 in "A Sampling Framework for Value-Based Reinforcement Learning", for stock DQN:
#   python -m rl_zoo3.train --algo dqn --env Acrobot-v1 --conf-file hyperparams/dqn_adam.yml
# A value with no comment is the paper's. lktd_dqn.yml explains the marks.

# Not in the paper: the class defaults
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

CartPole-v1:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  learning_rate: !!float 2.3e-3
  target_update_interval: 1000
  gamma: 0.99
  n_timesteps: !!float 5e4
  batch_size: 64
  learning_starts: 1000  # corrected: the table's 1e5 is longer than the run. This is RL Zoo's value
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  buffer_size: 100000  # open: RL Zoo's value

MountainCar-v0:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  learning_rate: !!float 4e-3
  target_update_interval: 600
  gamma: 0.98
  n_timesteps: !!float 2e5
  batch_size: 64
  learning_starts: 1000
  train_freq: 16
  gradient_steps: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.07
  buffer_size: 10000  # open: RL Zoo's value

LunarLander-v3:  # corrected: gymnasium has removed the table's -v2
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  learning_rate: !!float 6.3e-4
  target_update_interval: 250
  gamma: 0.99
  n_timesteps: !!float 1.2e5
  batch_size: 64
  learning_starts: 0
  train_freq: 4
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1  # corrected: the table has 0.25, but the text raises it for LKTD only. This is RL Zoo's value
  buffer_size: 50000  # open: RL Zoo's value

Acrobot-v1:
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[256, 256])"
  learning_rate: !!float 6.3e-4
  target_update_interval: 250
  gamma: 0.99
  n_timesteps: !!float 1e5
  batch_size: 64
  learning_starts: 0
  train_freq: 4
  gradient_steps: -1
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  buffer_size: 50000  # open: RL Zoo's value
