extends: hovernet
initialize: {_target_: nuclinoise.configure}
noise: polygon=1,merge=0.015
delta: 0.01
