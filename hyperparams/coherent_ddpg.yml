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

# DeepMind Control needs the `dmc` extra. As in the published results, each action is held for two frames.
dm_control/acrobot-swingup-v0: &control_suite
  policy: MlpPolicy
  n_timesteps: !!float 5e4
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip:
        skip: 2
    - gymnasium.wrappers.FlattenObservation
dm_control/ball_in_cup-catch-v0: *control_suite
dm_control/cartpole-balance-v0: *control_suite
dm_control/cartpole-balance_sparse-v0: *control_suite
dm_control/cartpole-swingup-v0: *control_suite
dm_control/cartpole-swingup_sparse-v0: *control_suite
dm_control/cheetah-run-v0: *control_suite
dm_control/dog-run-v0: *control_suite
dm_control/dog-stand-v0: *control_suite
dm_control/dog-trot-v0: *control_suite
dm_control/dog-walk-v0: *control_suite
dm_control/finger-spin-v0: *control_suite
dm_control/finger-turn_easy-v0: *control_suite
dm_control/finger-turn_hard-v0: *control_suite
dm_control/fish-swim-v0: *control_suite
dm_control/hopper-hop-v0: *control_suite
dm_control/hopper-stand-v0: *control_suite
dm_control/humanoid-run-v0: *control_suite
dm_control/humanoid-stand-v0: *control_suite
dm_control/humanoid-walk-v0: *control_suite
dm_control/pendulum-swingup-v0: *control_suite
dm_control/quadruped-run-v0: *control_suite
dm_control/quadruped-walk-v0: *control_suite
dm_control/reacher-easy-v0: *control_suite
dm_control/reacher-hard-v0: *control_suite
dm_control/walker-run-v0: *control_suite
dm_control/walker-stand-v0: *control_suite
dm_control/walker-walk-v0: *control_suite
