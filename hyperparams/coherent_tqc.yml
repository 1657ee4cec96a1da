# Each entry is marked:
#   tuned      chosen by runs of coherent_sac. docs/results.md has the figures.
#   not tuned  RL Zoo's settings for tqc (on MuJoCo, those for the task's older version), less gSDE, with the default noise.

# not tuned
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# === Classic control ===

# tuned
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: !!float 5e4
  learning_rate: !!float 1e-3
  buffer_size: 50000
  learning_starts: 0
  train_freq: 4
  tau: 0.04
  gamma: 0.9999
  ent_coef: 0.1
  weight_std_init: 0.3
  action_std_init: 0.1
  policy_kwargs: "dict(net_arch=[64, 64])"

# not tuned
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 20000
  learning_rate: !!float 1e-3

# === Box2D ===

# not tuned
LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: !!float 5e5
  learning_rate: lin_7.3e-4
  learning_starts: 10000
  tau: 0.01
  policy_kwargs: "dict(net_arch=[400, 300])"

# not tuned
BipedalWalker-v3:
  policy: MlpPolicy
  n_timesteps: !!float 5e5
  learning_rate: !!float 7.3e-4
  buffer_size: 300000
  learning_starts: 10000
  train_freq: 64
  gradient_steps: 64
  tau: 0.02
  gamma: 0.98
  policy_kwargs: "dict(net_arch=[400, 300])"

# === MuJoCo ===

# not tuned
Ant-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  learning_starts: 10000

# not tuned
HalfCheetah-v5: *mujoco

# not tuned
Walker2d-v5: *mujoco

# not tuned
Pusher-v5: *mujoco

# not tuned
Reacher-v5: *mujoco

# not tuned
InvertedPendulum-v5: *mujoco

# not tuned
InvertedDoublePendulum-v5: *mujoco

# not tuned
Hopper-v5:
  <<: *mujoco
  top_quantiles_to_drop_per_net: 5

# not tuned
Swimmer-v5:
  <<: *mujoco
  gamma: 0.999

# not tuned
Humanoid-v5: &humanoid
  <<: *mujoco
  n_timesteps: !!float 2e6

# not tuned
HumanoidStandup-v5: *humanoid
