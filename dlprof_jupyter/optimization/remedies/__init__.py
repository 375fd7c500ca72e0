"""The remedies, a file each. `catalogue` lists them."""
