# Merges an adapter into an FP8 model and serves the result as NVFP4. No BF16 copy is written.
#   BASE=~/Qwen3-8B-FP8 ADAPTER=~/adapter graftfs run examples/fp8-lora-nvfp4.yaml -- vllm serve {}
from: ${BASE}
steps:
  - dequantize: bf16
  - lora: ${ADAPTER}
  - quantize: nvfp4
