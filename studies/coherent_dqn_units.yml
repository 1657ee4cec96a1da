# CoherentDQN on one task in other units. Run it from the repository's root.
environments:
  Acrobot-v1: {steps: 2e4, scale: [-500, -75]}
seeds: 301-305
arms:
  Rewards times 0.001:
    algo: coherent_dqn
    params: {env_wrapper: [studies.rescaled.in_other_units: {reward: 0.001}]}
  Rewards times 1,000, observations from 900 to 1,100:
    algo: coherent_dqn
    params: {env_wrapper: [studies.rescaled.in_other_units: {reward: 1000, observations: [900.0, 1100.0]}]}
  CoherentDQN: {algo: coherent_dqn}  # the runs of coherent_dqn_peers.yml
