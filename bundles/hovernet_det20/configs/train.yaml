extends: hovernet
initialize: {_target_: nuclinoise.configure}
noise: forget=0.2
delta: 0.01
