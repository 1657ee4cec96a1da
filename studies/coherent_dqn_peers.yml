# CoherentDQN's defaults on the tasks and seeds of table6.yml, for the first part of its steps.
environments:
  CartPole-v1: {steps: 2e4, scale: [20, 500]}
  MountainCar-v0: {steps: 2e4, scale: [-200, -100]}
  LunarLander-v3: {steps: 6e4, scale: [-200, 250]}
  Acrobot-v1: {steps: 2e4, scale: [-500, -75]}
seeds: 301-305
arms:
  CoherentDQN: {algo: coherent_dqn}
