# About 30M parameters on simple stories, for one GPU.
sources: ["hf:roneneldan/TinyStories"]
vocab: 4096
batch: 128
steps: 6000  # 393M tokens
model: {layers: 8, width: 512, heads: 8, context: 512}
