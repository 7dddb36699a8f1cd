# From the checkout:
#   mkdir -p runs && DATA=$PWD/CoNSeP RUN_AS=$(id -u):$(id -g) docker compose -f docker/compose.yaml up
# TensorBoard is then at http://localhost:6006.
x-common: &common
  image: nuclinoise
  user: ${RUN_AS:-10001}
  init: true

services:
  train:
    <<: *common
    build: ..
    command: [train, "${BUNDLE:-hovernet_lite}"]
    shm_size: 2gb
    # Time to save a checkpoint after `docker compose stop`.
    stop_grace_period: 1m
    volumes:
      - ${DATA:?Set DATA to the absolute path of your dataset}:/data:ro
      - ../runs:/runs
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  tensorboard:
    <<: *common
    depends_on: [train]
    command: [tensorboard, --logdir, /runs, --host, 0.0.0.0]
    ports: ["127.0.0.1:6006:6006"]
    volumes:
      - ../runs:/runs:ro
