# CoherentDQN beside its peers, for the first steps of three tasks in table6.yml. Run it from the repository's root.
environments:
  CartPole-v1: {steps: 2e4, scale: [20, 500]}
  MountainCar-v0: {steps: 2e4, scale: [-200, -100]}
  Acrobot-v1: {steps: 2e4, scale: [-500, -75]}
seeds: 301-305
arms:
  QR-DQN, RL Zoo:  # ε falls over as many steps as in a run of the entry's own length.
    algo: qrdqn
    on:
      CartPole-v1: {params: {exploration_fraction: 0.4}}
      MountainCar-v0: {params: {exploration_fraction: 1.2}}
      Acrobot-v1: {params: {exploration_fraction: 0.6}}
  The ensemble with Adam:  # The best of the rates 1e-3, 3e-3 and 1e-2, on seed 1
    algo: coherent_dqn
    params: {policy: studies.adam_chains.AdamChainsPolicy, policy_kwargs: "dict(adam_rate=3e-3)"}
  CoherentDQN: {algo: coherent_dqn}
