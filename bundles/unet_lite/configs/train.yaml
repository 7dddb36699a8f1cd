# A distance map and a foreground head, on the network and schedule of hovernet_lite.
extends: hovernet_lite
initialize: {_target_: nuclinoise.configure}

epochs: 8
finetune_epochs: 2
tune_thresholds: aji_plus

network: {_target_: nuclinoise.LiteNet, classes: "@class_count", maps: 3, width: "@width"}
targets: {_target_: nuclinoise.transforms.DistanceTargetsd}
loss:
  _target_: nuclinoise.DistanceLoss
  foreground: true
  beta: 0.25
  smoothing: 0.1
  weights: {distance: 20, class_entropy: 0.5, class_dice: 0.25}
decoder: {_target_: nuclinoise.DistanceDecoder, foreground: true}
