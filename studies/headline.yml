# The README's first command, `python -m rl_zoo3.train --algo coherent_ppo`, beside the same with `--algo ppo`.
environments:
  CartPole-v1: {scale: [0, 500]}
seeds: 501-512
arms:
  PPO: {algo: ppo}
  CoherentPPO: {algo: coherent_ppo}
