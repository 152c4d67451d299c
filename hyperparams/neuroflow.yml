# Settings for `train.py --algo neuroflow`, in rl_zoo3's format. docs/results.md has their scores.

# Any other env gets NeuroFlow's own defaults.
default:
  policy: MlpLiquidPolicy
  n_timesteps: !!float 1e5

# The zoo looks for this entry, not the default, for Atari games. It is not tuned.
atari:
  policy: CnnLiquidPolicy
  n_timesteps: !!float 1e6
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  buffer_size: !!float 1e5
  learning_starts: !!float 2e4
  learning_rate: !!float 2e-4
  train_freq: 8
  gradient_steps: 1
  sequence_length: 16

# These small tasks are solved sooner by the clock with a short warm-up, a smaller memory and updates in rounds.
CartPole-v1: &small
  policy: MlpLiquidPolicy
  n_timesteps: 12000
  train_freq: 8
  learning_starts: 500
  policy_kwargs: {actor_neurons: 40}

CartPoleNoVel-v1: *small

Pendulum-v1: &pendulum
  <<: *small
  n_timesteps: 5000
  learning_starts: 600
  gamma: 0.96

PendulumNoVel-v1:
  <<: *pendulum
  n_timesteps: 8000

# The long warm-up finds the goal a few times; the fixed temperature keeps the policy from settling for standing still.
MountainCarContinuousNoVel-v0:
  policy: MlpLiquidPolicy
  n_timesteps: 36000
  train_freq: 16
  gradient_steps: 8
  learning_starts: 16000
  gamma: 0.999
  ent_coef: 0.02
  n_steps: 8

# The defaults serve these, and need fewer steps than the default entry gives them.
InvertedPendulum-v5: {policy: MlpLiquidPolicy, n_timesteps: 50000}
popgym-RepeatFirstEasy-v0: {policy: MlpLiquidPolicy, n_timesteps: 10000}
popgym-RepeatPreviousEasy-v0: {policy: MlpLiquidPolicy, n_timesteps: 15000}
