"""The output directory of a run: records, evidence and summaries."""
