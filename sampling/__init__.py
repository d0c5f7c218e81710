"""What sample.py plugs in: prompts, the choice of tokens, printing and --verify."""
