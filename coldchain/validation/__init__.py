"""Run the bytes that will be published in their real runtime, and judge them against the source model."""
