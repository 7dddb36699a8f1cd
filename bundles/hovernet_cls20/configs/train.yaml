extends: hovernet
initialize: {_target_: nuclinoise.configure}
noise: relabel=0.2
delta: 0.01
