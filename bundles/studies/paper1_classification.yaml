extends: paper1
title: Wrong classes
noise:
  - relabel=0.2|0.3|0.4
mirrors: [paper1/table8]
