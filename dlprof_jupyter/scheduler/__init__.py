"""The `torch.compile` backend that co-runs independent operators."""
