"""One file per model, and the registry. `unirank.layers` defines the letters used in shapes."""
