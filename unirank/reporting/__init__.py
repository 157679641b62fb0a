"""Presents the results of `unirank.analysis` as conclusions, tables, figures and HTML reports."""
