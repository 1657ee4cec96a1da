# What beta does, on a task whose only reward lies at the end of a long, consistent push.
environments:
  MountainCarContinuous-v0: {steps: 6e4, scale: [0, 100]}
seeds: 201-205
focus: beta 0.01
arms:
  PPO:
    algo: ppo
    params: {use_sde: false, policy_kwargs: "dict()"}
  gSDE, RL Zoo: {algo: ppo}
  beta 0: {algo: coherent_ppo, params: {beta: 0}}
  beta 0.01: {algo: coherent_ppo, params: {beta: 0.01}}
  beta 0.1: {algo: coherent_ppo, params: {beta: 0.1}}
  beta 1: {algo: coherent_ppo, params: {beta: 1}}
