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

# Small tasks learn as well with half the neurons and half the batch, at under half the time per step.
CartPole-v1: &small
  policy: MlpLiquidPolicy
  n_timesteps: 12000
  n_envs: 2
  train_freq: 5
  learning_starts: 500
  learning_rate: lin_2.5e-3
  tau: 0.03
  batch_size: 128
  sequence_length: 8
  n_steps: 8
  policy_kwargs: {actor_neurons: 40, critic_neurons: 40}

CartPoleNoVel-v1:
  <<: *small
  n_timesteps: 20000
  sequence_length: 16

Pendulum-v1: &pendulum
  <<: *small
  n_timesteps: 5000
  learning_starts: 600
  learning_rate: !!float 3e-3
  gamma: 0.96
  sequence_length: 4
  n_steps: 1

PendulumNoVel-v1:
  <<: *pendulum
  n_timesteps: 10000
  sequence_length: 8

# Bursts keep looking for the goal in the seeds whose warm-up missed it.
MountainCar-v0: &sparse
  <<: *small
  n_timesteps: 48000
  n_envs: 4
  learning_starts: 10000
  learning_rate: lin_2e-3
  tau: 0.02
  n_steps: 6
  burst_probability: 0.02

Acrobot-v1:
  <<: *sparse
  n_timesteps: 40000
  learning_starts: 2000
  tau: 0.03
  batch_size: 256
  n_steps: 3
  burst_probability: 0.002
  policy_kwargs: {critic_neurons: 20, sparsity: 0}

# The long warm-up finds the goal a few times; the fixed temperature keeps the policy from settling for standing still.
MountainCarContinuousNoVel-v0:
  policy: MlpLiquidPolicy
  n_timesteps: 36000
  train_freq: 16
  gradient_steps: 8
  learning_starts: 16000
  gamma: 0.999
  ent_coef: 0.02
  batch_size: 128
  n_steps: 8

InvertedPendulum-v5:
  <<: *small
  n_timesteps: 8000
  learning_starts: 1000
  learning_rate: !!float 2e-3
  n_steps: 3

# A longer horizon makes landing worth more than hovering, and bursts find out how a landing ends.
LunarLander-v3: &lander
  policy: MlpLiquidPolicy
  n_timesteps: !!float 1e5
  n_envs: 2
  train_freq: 8
  learning_rate: lin_2e-3
  gamma: 0.995
  tau: 0.02
  sequence_length: 16
  n_steps: 4
  burst_probability: 0.005

LunarLanderContinuous-v3:
  <<: *lander
  sequence_length: 8
  n_steps: 2

# In one step the lander moves too little for its speed to be read, so each action lasts four.
LunarLanderContinuousNoVel-v3:
  <<: *lander
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip: {skip: 4}
  n_timesteps: 60000
  gamma: 0.99
  n_steps: 1
  burst_probability: 0

# These observations are complete, so the critic's memory is all but off and its heads are wide.
HalfCheetah-v5: &mujoco
  policy: MlpLiquidPolicy
  n_timesteps: !!float 1e5
  n_envs: 8
  train_freq: 2
  learning_starts: 6000
  target_entropy: -3
  learning_rate: lin_3e-3
  gamma: 0.98
  tau: 0.02
  sequence_length: 4
  policy_kwargs: {actor_neurons: 160, critic_neurons: 10, sparsity: 0, net_arch: {pi: [], qf: [128, 128]}}

Hopper-v5:
  <<: *mujoco
  n_envs: 4
  train_freq: 4
  gradient_steps: 32
  learning_starts: 1000
  gamma: 0.99
  tau: 0.05
  batch_size: 128
  policy_kwargs: {actor_neurons: 80, critic_neurons: 10, sparsity: 0, net_arch: {pi: [], qf: [128, 128]}}

# Actions do not change what these tasks show next, so a short horizon only removes noise.
popgym-RepeatFirstEasy-v0: &popgym
  policy: MlpLiquidPolicy
  n_timesteps: 16000
  n_envs: 2
  train_freq: 8
  gradient_steps: 8
  learning_rate: !!float 2e-3
  gamma: 0.5
  batch_size: 208
  sequence_length: 52
  n_steps: 1

popgym-RepeatPreviousEasy-v0:
  <<: *popgym
  n_timesteps: 10000
  batch_size: 128
  sequence_length: 32

popgym-CountRecallEasy-v0:
  <<: *popgym
  n_timesteps: 160000
  n_envs: 8
  train_freq: 4
  gradient_steps: 4
  batch_size: 416
