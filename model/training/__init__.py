"""Training on Lightning. No other package imports lightning."""
