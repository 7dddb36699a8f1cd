extends: paper1
title: Combined errors, with and without pre-training on similar tissue
noise:
  - forget=0.4,relabel=0.3
  - forget=0.4,polygon=1,merge=0.015,relabel=0.3
pretraining: [similar, generic]
mirrors: [paper1/table9, paper1/tableA3, paper1/tableA4]
