heed_format: 3
corpus: e3dda706535fd4735e3a265e
held_out: adf20e861bb2
unseen: true
earlier: []
tokens: e3dda706535fd4735e3a265eadf20e861bb2-264
step_tokens: 64
hardware: 2-core CPU
aids:
- copying drill
- bigram start
parameters: 2776
held_out_tokens: 229
vocabulary: de32354ae049c31dd7e2f03f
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
  weight_decay: 0.0874
  bpe_dropout: 0.1
  aids: true
  echo: 0.0
  copying: true
  eval_every: 40
  val_tokens: 229
  save_every: null
  devices: 1
  nodes: 1
  wandb: false
  model:
    layers: 1
    width: 8
    heads: 2
    kv_heads: 2
    key_dim: 4
    value_dim: 4
    feed_forward: 16
    context: 16
    dropout: 0.0
    positions: rope
    attention: full
    window: null
    global_tokens: null
    stride: null
    qk_norm: false
    tied: true
    rope_base: 10000.0
    norm_eps: 1.0e-06
    vocab: 264
