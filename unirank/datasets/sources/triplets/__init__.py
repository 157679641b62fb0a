"""The importer of the paper's published blocks."""
