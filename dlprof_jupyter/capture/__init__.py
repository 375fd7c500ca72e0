"""Recording code while it runs."""
