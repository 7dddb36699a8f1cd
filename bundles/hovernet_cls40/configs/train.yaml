extends: hovernet
initialize: {_target_: nuclinoise.configure}
noise: relabel=0.4
delta: 0.01
