# SAC on two classic tasks, with the chain restarted after every update, as in the paper, and carried on.
environments:
  Pendulum-v1: {steps: 1e4, scale: [-1200, -150]}
  MountainCarContinuous-v0: {steps: 5e4, scale: [0, 100]}
seeds: 201-205
eval_freq: 1000
arms:
  Independent noise:
    algo: sac
    params: {use_sde: false}
    on:
      MountainCarContinuous-v0:  # less gSDE's arguments
        params: {policy_kwargs: "dict(net_arch=[64, 64])"}
  gSDE:
    algo: sac
    params: {use_sde: true}
  Coherent, restarted:
    algo: coherent_sac
    params: {restart_on_update: true}
  Coherent, carried:
    algo: coherent_sac
