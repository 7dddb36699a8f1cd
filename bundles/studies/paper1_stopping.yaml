extends: paper1
title: When to stop, by clean and by noisy validation
noise:
  - polygon=1,merge=0.015
  - forget=0.4
arms: [clean, noisy, none, long]
mirrors: [paper1/figure2]
