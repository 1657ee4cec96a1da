# Each entry is marked:
#   not tuned  RL Zoo's settings for td3 (on MuJoCo, those for the task's older version), less its action noise, with the
#              default noise.

# not tuned
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# === Classic control ===

# not tuned
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: !!float 3e5

# not tuned
Pendulum-v1: &short-horizon
  policy: MlpPolicy
  n_timesteps: 20000
  gamma: 0.98
  buffer_size: 200000
  learning_starts: 10000

# === Box2D ===

# not tuned
LunarLanderContinuous-v3:
  <<: *short-horizon
  n_timesteps: !!float 3e5

# not tuned
BipedalWalker-v3:
  <<: *short-horizon
  n_timesteps: !!float 1e6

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
Hopper-v5: *mujoco

# not tuned
Swimmer-v5:
  <<: *mujoco
  gamma: 0.9999

# not tuned
Humanoid-v5: &humanoid
  <<: *mujoco
  n_timesteps: !!float 2e6

# not tuned
HumanoidStandup-v5: *humanoid
