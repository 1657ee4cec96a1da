# Nothing here is tuned: every entry has the class defaults, and says only how long to train.

default: &default
  policy: MlpPolicy
  n_timesteps: !!float 1e5

Ant-v5: *default

HalfCheetah-v5: *default

Hopper-v5: *default

Walker2d-v5: *default

Pendulum-v1:
  <<: *default
  n_timesteps: !!float 1e4

MountainCarContinuous-v0:
  <<: *default
  n_timesteps: !!float 2e4

# It needs `--gym-packages gymnasium_robotics`.
FetchReach-v4:
  policy: MultiInputPolicy
  n_timesteps: !!float 1e4
  replay_buffer_class: HerReplayBuffer
