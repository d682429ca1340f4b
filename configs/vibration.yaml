# Long windows of stationary signal. A filter does each cluster's spectrum, the network does the impacts,
# and the student is finished against real windows.
data:
  window: 1024

stages:
  max_rank: 32
  max_clusters: 32
  filter_order: 96
  speed_condition: rpm

network:
  stem_kernel: 16
  stem_stride: 8
  widths: [32, 32, 48, 64, 64]
  skips: add
  middle_blocks: 1
  embedding: 64

diffusion:
  mmd: none
  condition_drop: 0.05

training:
  updates: 3000
  batch: 32
  learning_rate: 0.002

distillation:
  pairs: 3000
  updates: 600
  batch: 32
  learning_rate: 0.002
  matching_updates: 2000
