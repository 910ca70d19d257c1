"""One Prefect task per stage: its cache key, its retry policy and a call into the library."""
