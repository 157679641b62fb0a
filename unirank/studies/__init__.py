"""Studies: their configuration, design, search, execution and persistence."""
