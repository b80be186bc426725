"""One rank's open window."""
