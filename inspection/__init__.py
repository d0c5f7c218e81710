"""The loss, head scores, attention maps, figures and the page."""
