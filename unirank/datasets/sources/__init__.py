"""Dataset sources: the built-in datasets and custom logs, each described by a `LogSpec`, and the triplet importer."""
