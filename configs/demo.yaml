# A first run: a minute on the text that ships with Python.
# The copying drill teaches it an induction head, and with `echo` some rows keep it in practice.
minutes: 1
copying: true
echo: 0.125
weight_decay: 0.3
model: {layers: 2, width: 128, heads: 2, context: 128}
