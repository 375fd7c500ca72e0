"""Finding the best thread settings for a step by measuring."""
