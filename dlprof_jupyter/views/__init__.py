"""Text, HTML and charts."""
