# A first run: a minute on the text that ships with Python, with enough heads to look at.
# Sequences that echo themselves make it learn an induction head.
minutes: 1
echo: 0.33
model: {layers: 2, width: 128, heads: 4, context: 128}
