extends: hovernet
initialize: {_target_: nuclinoise.configure}
noise: forget=0.6
delta: 0.01
