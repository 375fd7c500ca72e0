"""Running on several ranks: layouts, collectives, time to train and sharding."""
