# Ten seeds for those tasks of one_word.yml on which five cannot tell whether 90% of the gain is kept.
environments:
  CartPole-v1: {steps: 5e4, scale: [50, 500]}
  LunarLander-v3: {steps: 6e4, scale: [-556, 200]}
  InvertedDoublePendulum-v5: {steps: 5e4, scale: [82, 9000]}
  Hopper-v5: {steps: 8e4, scale: [141, 3000]}
  Walker2d-v5: {steps: 5e4, scale: [110, 3000]}
  HalfCheetah-v5: {steps: 5e4, scale: [0, 3000]}
seeds: [401-405, 421-425]  # The first five are the runs of one_word.yml.
eval_freq: 10000
eval_episodes: 5
baseline: PPO
arms:
  PPO:
    algo: ppo
    params: &fused {policy_kwargs: "dict(optimizer_kwargs=dict(eps=1e-5, fused=True))"}
    on: &configs
      LunarLander-v3: &normalized {entry: default, params: {normalize: true}}
      InvertedDoublePendulum-v5: {entry: default}
      Hopper-v5: {entry: default}
      Walker2d-v5: *normalized
      HalfCheetah-v5: *normalized
  CoherentPPO: {algo: coherent_ppo, config: ppo.yml, params: *fused, on: *configs}
