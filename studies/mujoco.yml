# PPO on three MuJoCo tasks. The stock arms take RL Zoo's tuned -v4 entries, which it does not pick for -v5 by itself.
environments:
  HalfCheetah-v5: {steps: 3e5}
  Hopper-v5: {steps: 3e5}
  Walker2d-v5: {steps: 3e5}
seeds: 201-205
eval_freq: 15000
arms:
  PPO, RL Zoo:
    algo: ppo
    on: &tuned
      HalfCheetah-v5: {entry: HalfCheetah-v4}
      Hopper-v5: {entry: Hopper-v4}
      Walker2d-v5: {entry: Walker2d-v4}
  gSDE:
    algo: ppo
    params: {use_sde: true, sde_sample_freq: 4}
    on: *tuned
  Independent noise of our size:  # With beta 1 the weights are drawn afresh at every step.
    algo: coherent_ppo
    params: {beta: 1}
  Coherent:
    algo: coherent_ppo
