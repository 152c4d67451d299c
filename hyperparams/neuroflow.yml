default:
  policy: MlpLiquidPolicy
  n_timesteps: !!float 1e5
