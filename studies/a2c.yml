# A2C on two classic tasks, with the chain restarted after every update, as in the paper, and carried on.
# The coherent entry is the best of 7 settings on each task.
environments:
  Pendulum-v1: {steps: 4e5, scale: [-1200, -150]}
  MountainCarContinuous-v0: {steps: 1e5, scale: [0, 100]}
seeds: 201-205
eval_freq: 10000
arms:
  Independent noise:  # RL Zoo's entries are for gSDE, whose `log_std_init` would leave this arm little noise.
    algo: a2c
    params: {use_sde: false, policy_kwargs: "dict(ortho_init=False)"}
  Independent noise, our settings:
    algo: a2c
    config: coherent_a2c.yml
    without: [beta, weight_std_init, action_std_init]
  gSDE, RL Zoo:
    algo: a2c
  Coherent, restarted:
    algo: coherent_a2c
    params: {restart_on_update: true, sequence_length: None, learn_noise_features: true}
  Coherent, carried:
    algo: coherent_a2c
