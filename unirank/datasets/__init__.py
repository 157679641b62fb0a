"""Conversion of raw logs to blocks: one pipeline, and one `LogSpec` per dataset."""
