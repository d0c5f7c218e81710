"""The network, and nothing else. Start at gpt.py."""
