"""The figures of a report. These modules import Matplotlib, so import them only when a figure is needed."""
