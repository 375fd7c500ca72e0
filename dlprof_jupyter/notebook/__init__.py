"""Magics, widgets and the bridge to the side panel."""
