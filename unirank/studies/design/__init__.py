"""What a study trains: variants, search spaces, scaling grids, ablations and the objective."""
