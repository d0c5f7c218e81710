# GPT-2 small's size and tokens on FineWeb-Edu, so that the loss compares with published ones.
sources: ["hf:HuggingFaceFW/fineweb-edu"]
subset: sample-10BT
tokenizer: gpt2
batch: 512
steps: 19073  # 10B tokens
model: {layers: 12, width: 768, heads: 12, context: 1024, tied: true}
