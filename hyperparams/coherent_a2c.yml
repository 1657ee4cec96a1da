# Each entry is marked:
#   tuned      chosen by runs of coherent_a2c. docs/results.md has the figures.
#   not tuned  RL Zoo's settings for a2c, less gSDE, with the default noise.

# not tuned
default:
  policy: MlpPolicy
  n_timesteps: !!float 1e6

# not tuned
atari:
  policy: CnnPolicy
  n_timesteps: !!float 1e7
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 16
  ent_coef: 0.01
  vf_coef: 0.25
  policy_kwargs: "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))"

# === Classic control ===

# tuned
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1.5e5
  normalize: true
  n_envs: 8
  n_steps: 32
  learning_rate: lin_2e-3
  beta: 0.01
  action_std_init: 0.6

# not tuned
Acrobot-v1: &acrobot
  policy: MlpPolicy
  n_timesteps: !!float 5e5
  normalize: true
  n_envs: 16

# not tuned
MountainCar-v0:
  <<: *acrobot
  n_timesteps: !!float 1e6

# tuned
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  normalize: true
  n_envs: 4
  n_steps: 100
  weight_std_init: 0.15
  action_std_init: 0.5

# tuned
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 4e5
  normalize: true
  n_envs: 8
  n_steps: 8
  gamma: 0.9
  gae_lambda: 0.9
  vf_coef: 0.4
  learning_rate: lin_3e-3
  beta: 0.3
  weight_std_init: 0.05
  action_std_init: 1
  policy_kwargs: "dict(ortho_init=False)"

# === Box2D ===

# not tuned
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  n_envs: 8
  gamma: 0.995
  ent_coef: !!float 1e-5
  learning_rate: lin_0.00083

# not tuned
LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: !!float 5e6
  normalize: true
  n_envs: 4
  n_steps: 8
  gamma: 0.99
  gae_lambda: 0.9
  vf_coef: 0.4
  learning_rate: lin_7e-4
  policy_kwargs: "dict(ortho_init=False)"

# === MuJoCo ===

# not tuned
Ant-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  normalize: true

# not tuned
Humanoid-v5: &humanoid
  <<: *mujoco
  n_timesteps: !!float 2e6

# not tuned
HumanoidStandup-v5: *humanoid

# not tuned
Swimmer-v5:
  <<: *mujoco
  gamma: 0.9999

# not tuned
HalfCheetah-v5: *mujoco

# not tuned
Hopper-v5: *mujoco

# not tuned
InvertedDoublePendulum-v5: *mujoco

# not tuned
InvertedPendulum-v5: *mujoco

# not tuned
Pusher-v5: *mujoco

# not tuned
Reacher-v5: *mujoco

# not tuned
Walker2d-v5: *mujoco
