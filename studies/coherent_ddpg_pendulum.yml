# The first steps of Pendulum, beside RL Zoo's tuned SAC. Run it from the repository's root.
environments:
  Pendulum-v1: {steps: 1e4, scale: [-1355, -150]}
seeds: 201-205
eval_freq: 1000
arms:
  SAC, RL Zoo: {algo: sac, params: {use_sde: false}}
  CoherentDDPG: {algo: coherent_ddpg}
