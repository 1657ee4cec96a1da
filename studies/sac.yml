# SAC on MountainCarContinuous, with the chain restarted after every update, as in the paper, and carried on.
# The coherent entry was tuned on seeds 1 to 4, and makes a quarter as many updates as RL Zoo's.
environments:
  MountainCarContinuous-v0: {steps: 5e4, scale: [0, 100]}
seeds: 201-205
eval_freq: 1000
arms:
  Independent noise:
    algo: sac
    params: {use_sde: false, policy_kwargs: "dict(net_arch=[64, 64])"}  # less gSDE's arguments
  gSDE:
    algo: sac
    params: {use_sde: true}
  Coherent, restarted:
    algo: coherent_sac
    params: {restart_on_update: true}
  Coherent, carried:
    algo: coherent_sac
