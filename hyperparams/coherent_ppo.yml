default:
  n_timesteps: !!float 1e6
  policy: MlpPolicy
