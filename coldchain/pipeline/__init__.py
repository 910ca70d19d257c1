"""One model's run: what its stages do, without Prefect."""
