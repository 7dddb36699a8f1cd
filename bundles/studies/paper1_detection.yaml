extends: paper1
title: Forgotten nuclei
noise:
  - forget=0.2|0.4|0.6
mirrors: [paper1/table2, paper1/table3, paper1/table4, paper1/table5]
