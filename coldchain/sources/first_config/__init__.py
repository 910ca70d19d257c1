"""Work out a first config from what lies in a folder, without running any of it."""
