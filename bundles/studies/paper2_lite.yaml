# Paper 2's highest rate and its annotator pairs, with a small network and one seed against three clean ones.
extends: paper2
title: Errors within and between annotators, with a small network
bundle: unet_lite
noise:
  - oversize|undersize|contour|merge|split|jitter|holes|approximate|forget=0.5,per=image
  - annotators=oversize+undersize|oversize+contour|oversize+approximate|oversize+none
  - annotators=undersize+contour|undersize+approximate|undersize+none
  - annotators=contour+approximate|contour+none|approximate+none
seeds: 1
clean_seeds: 3
mirrors: [paper2]
