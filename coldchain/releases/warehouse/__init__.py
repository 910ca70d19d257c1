"""BigQuery: its limits, and importing, checking and replacing models there."""
