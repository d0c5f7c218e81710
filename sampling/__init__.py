"""What sample.py plugs in: prompts, filters, batches, printing, --verify and --copied."""
