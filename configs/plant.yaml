# For signals that are smooth, switch or obey rules. `train` takes it by itself where the data calls for it.
# The recipe lowers the updates and raises the dropout for a small table.
stages:
  recipe: plant

network:
  stem_kernel: 3
  stem_stride: 1
  widths: [48, 64, 64]
  skips: add

diffusion:
  condition_drop: 0.02
  mmd: none

sampling:
  sampler: multistep
  steps: 8

training:
  updates: 4000
  batch: 48
  learning_rate: 0.004
  ema: 0.99

distillation:
  pairs: 10000
  updates: 1500
  narrow_width: null
  batch: 48
  learning_rate: 0.001
