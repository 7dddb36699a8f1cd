# The roles reversed: PanNuke as --data, and MoNuSAC as --pretrain_data.
extends: paper1
title: Combined errors at two levels
noise:
  - forget=0.4,relabel=0.3
  - forget=0.6,relabel=0.4
mirrors: [paper1/tableA5]
