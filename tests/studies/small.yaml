extends: quick
clean_seeds: 1
settings: {tune_thresholds: none}
