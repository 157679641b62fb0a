"""The stages that convert the log of a `LogSpec` to blocks. `build` runs them in order."""
