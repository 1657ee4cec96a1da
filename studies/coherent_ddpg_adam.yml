# The same design with Adam in place of the Kalman step, at two rates. Run it from the repository's root.
environments:
  HalfCheetah-v5: {steps: 2e4}
  Hopper-v5: {steps: 2e4}
seeds: 701-703
eval_freq: 20000
arms:
  Adam at 1e-3:
    algo: coherent_ddpg
    params: {policy: studies.adam_chains.AdamDDPGPolicy, policy_kwargs: "dict(adam_rate=1e-3)"}
  Adam at 3e-3:
    algo: coherent_ddpg
    params: {policy: studies.adam_chains.AdamDDPGPolicy, policy_kwargs: "dict(adam_rate=3e-3)"}
