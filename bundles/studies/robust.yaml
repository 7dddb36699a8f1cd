title: Robust training against stopping early
bundle: hovernet_lite
noise:
  - forget=0.4,relabel=0.3
arms: [clean, robust]
seeds: 3
