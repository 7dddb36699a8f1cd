extends: hovernet
initialize: {_target_: nuclinoise.configure}
noise: forget=0.4,polygon=1,merge=0.015,relabel=0.3
delta: 0.01
