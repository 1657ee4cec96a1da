# What beta does, on a swing-up that pays nothing until the pendulum is nearly upright. Run it from the repository's root.
# All arms but RL Zoo's share the better of 2 settings that were tried for the coherent ones.
gym_packages: studies.sparse_pendulum
environments:
  SparsePendulum-v0: {steps: 1.6e5, scale: [0, 160]}
seeds: 201-205
eval_freq: 10000
focus: beta 0.01
arms:
  Independent noise:
    algo: ppo
    entry: default
    params: &shared {normalize: true, n_envs: 8, n_steps: 256, batch_size: 256, gamma: 0.95, learning_rate: lin_2e-3}
  gSDE, RL Zoo:  # Its entry for the dense task, which draws new noise every 4 steps
    algo: ppo
    entry: Pendulum-v1
  gSDE:  # with noise of our size that lasts as long as that of beta 0.01
    algo: ppo
    entry: default
    params: {<<: *shared, use_sde: true, sde_sample_freq: 100, policy_kwargs: "dict(log_std_init=-1.6)"}
  beta 0:
    algo: coherent_ppo
    params: &coherent {<<: *shared, weight_std_init: 0.2, action_std_init: 0.5, beta: 0}
  beta 0.01: {algo: coherent_ppo, params: {<<: *coherent, beta: 0.01}}
  beta 0.1: {algo: coherent_ppo, params: {<<: *coherent, beta: 0.1}}
  beta 1: {algo: coherent_ppo, params: {<<: *coherent, beta: 1}}
