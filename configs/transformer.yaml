# The shape of the decoder in "Attention Is All You Need", with today's norm and gated layer.
model:
  layers: 6
  width: 512
  heads: 8          # of 64 each
  feed_forward: 1376  # three matrices of this size weigh as much as the paper's two of 2,048
  positions: sinusoidal
  qk_norm: false
  dropout: 0.1
