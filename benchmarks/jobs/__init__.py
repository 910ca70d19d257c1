"""Each job measures one thing, and yields rows for the report's tables."""
