# The four tasks of Table 6 in "A Sampling Framework for Value-Based Reinforcement Learning", at its step counts.
# The scale runs from about a random policy's reward to a solved task's.
environments:
  CartPole-v1: {steps: 5e4, scale: [20, 500]}
  MountainCar-v0: {steps: 2e5, scale: [-200, -100]}
  LunarLander-v3: {steps: 1.2e5, scale: [-200, 250]}
  Acrobot-v1: {steps: 1e5, scale: [-500, -75]}
seeds: 301-305
arms:
  Adam, Table 6: {algo: dqn, config: dqn_adam.yml}
  Adam, RL Zoo: {algo: dqn}
  Swap: {algo: dqn, params: {policy: sb3_coherent_lktd.LKTDPolicy}}  # LKTD's defaults were chosen on seeds 1 to 4.
  LKTD, Table 6: {algo: lktd_dqn}
  Adam, our settings:  # It shows how much of the tuned file's gain is LKTD's. It is not tuned, and has LKTD's step size.
    algo: dqn
    config: lktd_dqn_tuned.yml
    without: [temperature, td_error_std]
  # The best of 3 settings on CartPole, 18 on MountainCar, 12 on LunarLander and about 25 on Acrobot, many in short runs
  LKTD, tuned: {algo: lktd_dqn, config: lktd_dqn_tuned.yml}
