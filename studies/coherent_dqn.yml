# CoherentDQN's defaults beside RL Zoo's tuned DQN, at the steps and on the seeds of table6.yml, whose runs of DQN these are.
environments:
  CartPole-v1: {steps: 5e4, scale: [20, 500]}
  LunarLander-v3: {steps: 1.2e5, scale: [-200, 250]}
seeds: 301-305
arms:
  Adam, RL Zoo: {algo: dqn}
  CoherentDQN: {algo: coherent_dqn}
