heed_format: 2
corpus: 014c860c8d9166e3fa47a9b7
tokens: 014c860c8d9166e3fa47a9b7-264
held_out: cd87dcf6bac1cbdd78204a7c
split:
  threshold: 0.0
  passage: 158
hardware: 2-core CPU
parameters: 26784
pinned:
- - 0
  - 0
- - 1
  - 0
held_out_tokens: 98
chosen:
- batch
- copying
- model.context
- model.feed_forward
- model.heads
- model.layers
- model.width
- precision
- sources
- steps
- vocab
vocabulary: 62c54ddf8d19a295d6d25337
settings:
  column: []
  lines: false
  encoding: utf-8
  subset: null
  split: train
  max_bytes: null
  sources:
  - text.txt
  val: []
  tokenizer: bpe
  vocab: 264
  data_dir: null
  device: auto
  precision: fp32
  compile: false
  init: null
  steps: 2
  minutes: null
  seed: 0
  batch: 4
  micro_batch: 4
  lr: 0.045
  weight_decay: 0.1053
  aids: true
  echo: 0.0
  copying: true
  eval_every: 10
  val_tokens: 98
  save_every: null
  devices: 1
  nodes: 1
  wandb: false
  recipe: 2
  model:
    layers: 2
    width: 32
    heads: 2
    kv_heads: 2
    key_dim: 16
    value_dim: 16
    feed_forward: 8
    context: 16
    dropout: 0.0
    positions: rope
    attention: full
    window: null
    global_tokens: null
    stride: null
    qk_norm: false
    tied: false
    rope_base: 10000.0
    norm_eps: 1.0e-06
    vocab: 264
