# Does the swap keep its policy with returns of several steps? All arms have RL Zoo's entry.
environments:
  CartPole-v1: {steps: 5e4, scale: [20, 500]}
seeds: 301-305
arms:
  Adam, 4 steps: {algo: dqn, params: {n_steps: 4}}
  Swap, 4 steps: {algo: dqn, params: {n_steps: 4, policy: sb3_coherent_lktd.LKTDPolicy}}
