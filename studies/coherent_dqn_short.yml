# CoherentDQN's defaults on Table 6's other two tasks, for a tenth and a fifth of its steps.
environments:
  MountainCar-v0: {steps: 2e4, scale: [-200, -100]}
  Acrobot-v1: {steps: 2e4, scale: [-500, -75]}
seeds: 301-305
arms:
  CoherentDQN: {algo: coherent_dqn}
