# Nothing here is tuned: every entry has the class defaults, and says only how long to train.

default: &default
  policy: MlpPolicy
  n_timesteps: !!float 1e5

CartPole-v1:
  <<: *default
  n_timesteps: !!float 5e4

MountainCar-v0: *default

Acrobot-v1: *default

LunarLander-v3:
  <<: *default
  n_timesteps: !!float 1.2e5

sb3_coherent_lktd/DeepSea-v0:
  <<: *default
  n_timesteps: !!float 1e4
  train_freq: 1

sb3_coherent_lktd/IndoorEscape-v0:
  <<: *default
  gamma: 0.9

# Not tried at full length. The wrappers and the buffer are those of RL Zoo's entry for dqn
atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  buffer_size: 100000
