"""Statistics, comparisons, curves, figures and the report. It takes tables, never a `Run`."""
