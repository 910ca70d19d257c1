"""Prefect flows: release one model, release a batch, roll back."""
