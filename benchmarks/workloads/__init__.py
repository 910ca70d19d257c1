"""The models that are measured, and their seeded checkpoints and inputs."""
