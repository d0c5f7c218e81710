# A first run, on the text that ships with Python. It takes about a minute on two cores.
# The plan would fit these four to the machine. Fixed, they are the same for a whole class.
steps: 1400
batch: 16
lr: 0.03
vocab: 1024
# The copying drill teaches it an induction head, and with `echo` some rows keep it in practice.
copying: true
echo: 0.125
weight_decay: 0.3
model: {layers: 2, width: 128, heads: 2, context: 128}
