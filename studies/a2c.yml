# A2C on two classic tasks, with the chain restarted after every update, as in the paper, and carried on.
environments:
  Pendulum-v1: {steps: 2e5, scale: [-1200, -150]}
  MountainCarContinuous-v0: {steps: 1e5, scale: [0, 100]}
seeds: 201-205
arms:
  Independent noise:
    algo: a2c
    params: {use_sde: false, policy_kwargs: "dict(ortho_init=False)"}
  gSDE:
    algo: a2c
    params: {use_sde: true}
  Coherent, restarted:
    algo: coherent_a2c
    params: {restart_on_update: true, sequence_length: None, learn_noise_features: true}
  Coherent, carried:
    algo: coherent_a2c
