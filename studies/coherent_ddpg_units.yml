# CoherentDDPG on one task in other units. Run it from the repository's root.
environments:
  Pendulum-v1: {steps: 5e3, scale: [-1355, -150]}
seeds: 701-705
eval_freq: 1000
arms:
  Rewards times 0.001:
    algo: coherent_ddpg
    params: {env_wrapper: [studies.rescaled.in_other_units: {reward: 0.001}]}
  Rewards times 1,000, observations from 900 to 1,100, actions from 0 to 500:
    algo: coherent_ddpg
    params: {env_wrapper: [studies.rescaled.in_other_units: {reward: 1000, observations: [900.0, 1100.0], actions: [0.0, 500.0]}]}
  CoherentDDPG: {algo: coherent_ddpg}
