"""Attention maps, head scores, figures and the page."""
