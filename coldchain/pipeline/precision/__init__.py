"""Choose how many bits each layer of a target gets."""
