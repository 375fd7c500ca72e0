"""Replays a oneDNN or MKL call from nothing but its line in a verbose log."""
