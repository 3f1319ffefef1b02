"""The status page and the report: the same curves, live or in a file. Neither needs torch."""
