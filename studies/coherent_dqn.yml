# CoherentDQN's defaults beside RL Zoo's tuned DQN, on the hardest task of table6.yml, with its steps and seeds.
environments:
  LunarLander-v3: {steps: 1.2e5, scale: [-200, 250]}
seeds: 301-305
arms:
  Adam, RL Zoo: {algo: dqn}  # the runs of table6.yml
  CoherentDQN: {algo: coherent_dqn}
