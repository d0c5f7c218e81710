"""Settings, the automatic plan and the presets. Nothing here imports torch."""
