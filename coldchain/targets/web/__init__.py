"""What formats that run in JavaScript share: npm packages, a server on this machine, and Chromium."""
