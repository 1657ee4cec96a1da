# Does CoherentDDPG hold up in a longer run?
environments:
  Hopper-v5: {steps: 3e5}
  HalfCheetah-v5: {steps: 3e5}
seeds: 711
eval_freq: 20000
arms:
  CoherentDDPG: {algo: coherent_ddpg}
