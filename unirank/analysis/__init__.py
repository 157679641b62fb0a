"""Statistics over recorded runs: comparisons, trial analysis and scaling laws. `unirank.reporting` presents them."""
