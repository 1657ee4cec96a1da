# PPO on three MuJoCo tasks. The stock arms take RL Zoo's tuned -v4 entries, which it does not pick for -v5 by itself.
# Those are made for a million steps. The coherent entry is the best of 7 settings on HalfCheetah, 3 on Hopper and 2 on
# Walker2d, tried with the stock arm's scores on seed 201 in view. gSDE is not tuned.
environments:
  HalfCheetah-v5: {steps: 3e5}
  Hopper-v5: {steps: 3e5}
  Walker2d-v5: {steps: 3e5}
seeds: 201-205
eval_freq: 20000
eval_episodes: 5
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
    on:
      <<: *tuned
      Walker2d-v5:  # Its entry has `log_std_init` 0, which under gSDE gives several times the action range.
        entry: Walker2d-v4
        params: {policy_kwargs: "dict(log_std_init=-2)"}
  Independent noise of our size:  # With beta 1 the weights are drawn afresh at every step.
    algo: coherent_ppo
    params: {beta: 1}
  Coherent:
    algo: coherent_ppo
