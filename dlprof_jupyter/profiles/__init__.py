"""The plain record of a run, its tables and its saved form."""
