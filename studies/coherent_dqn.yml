# CoherentDQN's defaults beside RL Zoo's tuned DQN, on the tasks and steps of table6.yml, and its first three seeds.
environments:
  CartPole-v1: {steps: 5e4, scale: [20, 500]}
  MountainCar-v0: {steps: 2e5, scale: [-200, -100]}
  LunarLander-v3: {steps: 1.2e5, scale: [-200, 250]}
  Acrobot-v1: {steps: 1e5, scale: [-500, -75]}
seeds: 301-303
arms:
  Adam, RL Zoo: {algo: dqn}  # the runs of table6.yml
  CoherentDQN: {algo: coherent_dqn}
