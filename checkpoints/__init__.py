"""Models on disk: the run folder, Hugging Face and GGUF."""
