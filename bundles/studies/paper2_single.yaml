extends: paper2
title: One inconsistent annotator
noise:
  - oversize|undersize|contour|merge|split|jitter|holes|approximate|forget=0.1|0.25|0.5,per=image
mirrors: [paper2/figure4]
