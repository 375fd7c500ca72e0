"""Every private torch API that we use, and every difference between torch's versions."""
