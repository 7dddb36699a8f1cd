# Half of the test images are the pool that validation sets of each size are drawn from, five times.
title: How many images must be annotated carefully
bundle: hovernet_lite
noise:
  - forget=0.4
  - forget=0.4,relabel=0.3
arms: [clean, none]
splits: 5
split_share: 0.5
validation_sizes: [1, 2, 4, 8, 16, 32]
settings: {criterion: loss, delta: 0.01, tune_thresholds: none}
clean_settings: {delta: 0.001}
