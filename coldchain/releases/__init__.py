"""Published releases: their manifests, uploading them, and which one is live."""
