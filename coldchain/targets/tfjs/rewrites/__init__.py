"""Rewrites into the ops that TF.js has, gets right on every backend, and runs fastest."""
