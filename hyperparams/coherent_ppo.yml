# Each entry is marked:
#   tuned      chosen by runs of coherent_ppo. docs/results.md has the figures.
#   not tuned  RL Zoo's settings for ppo (on MuJoCo, those for the task's older version), with the default noise.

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
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01

# === Classic control ===

# not tuned
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_0.001
  clip_range: lin_0.2

# tuned
Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1.2e5
  normalize: true
  n_envs: 16
  n_steps: 256
  batch_size: 256
  n_epochs: 8
  gae_lambda: 0.94
  learning_rate: !!float 1e-3
  beta: 0.01
  action_std_init: 0.6

# not tuned
MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  normalize: true
  n_envs: 16
  n_steps: 16
  n_epochs: 4
  gae_lambda: 0.98

# tuned
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: !!float 6e4
  normalize: true
  n_envs: 4
  n_steps: 512
  batch_size: 256
  gamma: 0.9999
  learning_rate: !!float 1e-3
  weight_std_init: 0.15
  action_std_init: 0.5

# tuned
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1.2e5
  normalize: true
  n_envs: 8
  n_steps: 256
  batch_size: 256
  gamma: 0.9
  learning_rate: lin_2e-3
  beta: 0.1
  action_std_init: 0.6

# === Box2D ===

# not tuned
LunarLander-v3: &lunar-lander
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 16
  n_steps: 1024
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01

# not tuned
LunarLanderContinuous-v3: *lunar-lander

# === MuJoCo ===

# not tuned
Ant-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  normalize: true

# not tuned
Pusher-v5: *mujoco

# not tuned
Swimmer-v5:
  <<: *mujoco
  n_envs: 4
  n_steps: 1024
  batch_size: 256
  gamma: 0.9999
  gae_lambda: 0.98
  learning_rate: !!float 6e-4

# tuned
Walker2d-v5: &walker
  <<: *mujoco
  n_timesteps: !!float 3e5
  n_envs: 8
  n_steps: 256
  batch_size: 256
  learning_rate: lin_6e-4
  beta: 0.1
  action_std_init: 0.4

# tuned
HalfCheetah-v5:
  <<: *walker
  gamma: 0.98
  gae_lambda: 0.92
  beta: 0.2
  weight_std_init: 0.025
  action_std_init: 0.22

# tuned
Hopper-v5:
  <<: *walker
  gamma: 0.995
  learning_rate: lin_4e-4
  weight_std_init: 0.08
  action_std_init: 0.12
  policy_kwargs: "dict(net_arch=[128, 128], activation_fn=nn.ReLU, ortho_init=False)"

# not tuned
Humanoid-v5:
  <<: *mujoco
  n_timesteps: !!float 1e7
  n_steps: 512
  batch_size: 256
  n_epochs: 5
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: !!float 3.56987e-05
  clip_range: 0.3
  ent_coef: 0.00238306
  vf_coef: 0.431892
  max_grad_norm: 2
  action_std_init: 0.135
  policy_kwargs: &wide-relu "dict(net_arch=[256, 256], activation_fn=nn.ReLU, ortho_init=False)"

# not tuned
HumanoidStandup-v5:
  <<: *mujoco
  n_timesteps: !!float 1e7
  n_steps: 512
  batch_size: 32
  n_epochs: 20
  gamma: 0.99
  gae_lambda: 0.9
  learning_rate: !!float 2.55673e-05
  clip_range: 0.3
  ent_coef: !!float 3.62109e-06
  vf_coef: 0.430793
  max_grad_norm: 0.7
  action_std_init: 0.135
  policy_kwargs: *wide-relu

# not tuned
InvertedPendulum-v5:
  <<: *mujoco
  n_steps: 32
  batch_size: 64
  n_epochs: 5
  gamma: 0.999
  gae_lambda: 0.9
  learning_rate: 0.000222425
  clip_range: 0.4
  ent_coef: !!float 1.37976e-07
  vf_coef: 0.19816
  max_grad_norm: 0.3

# not tuned
InvertedDoublePendulum-v5:
  <<: *mujoco
  n_steps: 128
  batch_size: 512
  n_epochs: 10
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: 0.000155454
  clip_range: 0.4
  ent_coef: !!float 1.05057e-06
  vf_coef: 0.695929
  max_grad_norm: 0.5

# not tuned
Reacher-v5:
  <<: *mujoco
  n_steps: 512
  batch_size: 32
  n_epochs: 5
  gamma: 0.9
  gae_lambda: 1
  learning_rate: 0.000104019
  clip_range: 0.3
  ent_coef: !!float 7.52585e-08
  vf_coef: 0.950368
  max_grad_norm: 0.9
