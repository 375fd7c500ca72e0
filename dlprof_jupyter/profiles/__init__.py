"""The Profile, its tables and its saved form."""
