"""Settings that change how fast code runs."""
