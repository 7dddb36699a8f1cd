extends: paper1
title: Rough outlines and merged nuclei
noise:
  - polygon=1,merge=0.015
mirrors: [paper1/table6, paper1/table7, paper1/tableA2]
