"""What train.py plugs in: the optimizer, the schedule, callbacks and the Trainer."""
