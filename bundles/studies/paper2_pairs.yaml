extends: paper2
title: Two annotators with different habits
noise:
  - annotators=oversize+undersize|oversize+contour|oversize+approximate|oversize+none
  - annotators=undersize+contour|undersize+approximate|undersize+none
  - annotators=contour+approximate|contour+none|approximate+none
mirrors: [paper2/table1]
