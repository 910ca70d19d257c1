"""The content-addressed store under COLDCHAIN_HOME: blobs, and the cached results that refer to them."""
