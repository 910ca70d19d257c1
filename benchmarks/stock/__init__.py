"""Published files in stock runtimes. No code of coldchain's takes part in loading or calling them."""
