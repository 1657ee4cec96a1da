# CoherentDDPG with its defaults, which were chosen on these tasks with other seeds. ddpg_report.py sets it beside SAC.
environments:
  Hopper-v5: {steps: 5e4}
  HalfCheetah-v5: {steps: 5e4}
  Walker2d-v5: {steps: 5e4}
  Ant-v5: {steps: 5e4}
seeds: 801-803
eval_freq: 10000
eval_episodes: 5
arms:
  CoherentDDPG: {algo: coherent_ddpg}
