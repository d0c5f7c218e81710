"""Typed settings, their one resolver, the plan and the presets. No torch."""
