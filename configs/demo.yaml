# A first run: a minute on the text that ships with Python, with enough heads to look at.
minutes: 1
model: {layers: 3, heads: 4, context: 128}
