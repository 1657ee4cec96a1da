# Three tasks on which no default was chosen. Both arms have their defaults: RL Zoo has no SAC entry for Pusher-v5 or
# Reacher-v5, and its entry for the lander acts at random for 10,000 steps.
environments:
  LunarLanderContinuous-v3: {steps: 1.5e4, scale: [-200, 250]}
  Pusher-v5: {steps: 1.5e4, scale: [-150, -20]}
  Reacher-v5: {steps: 1.5e4, scale: [-45, -3.5]}
seeds: 701-703
eval_freq: 3000
arms:
  SAC: {algo: sac, entry: default}
  CoherentDDPG: {algo: coherent_ddpg}
