# A long context at a cost that grows linearly: each token reads the last 256 and the first 4.
batch: 1
model:
  layers: 4
  width: 128
  heads: 4
  context: 8192
  attention: window
  window: 256
  global_tokens: 4
