# Images, through one small extractor. Run it from the repository's root.
gym_packages: studies.minatar_task
environments:
  MinAtar/Breakout-v1: {steps: 2e5}
  MinAtar/SpaceInvaders-v1: {steps: 2e5}
  MinAtar/Asterix-v1: {steps: 2e5}  # No rule was chosen on this game.
seeds: 301-303
eval_freq: 10000
eval_episodes: 20
arms:
  DQN:  # Not tuned. It has the updates and the batches of CoherentDQN.
    algo: dqn
    config: ../hyperparams/coherent_dqn.yml
    entry: default
    params:
      policy_kwargs: &network "dict(features_extractor_class=importlib.import_module('studies.minatar_task').SmallCNN)"
      learning_rate: 5e-4
      batch_size: 64
      buffer_size: 100000
      learning_starts: 5000
      target_update_interval: 1000
      exploration_fraction: 0.25
      exploration_final_eps: 0.1
  CoherentDQN: {algo: coherent_dqn, entry: default, params: {policy_kwargs: *network}}
