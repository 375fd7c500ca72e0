"""Thread settings, the search for the best ones, and the width guideline."""
