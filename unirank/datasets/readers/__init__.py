"""Readers that turn raw files and data frames into typed Arrow tables."""
