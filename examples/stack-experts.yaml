# Turns three tensors for each expert into two for each layer, as transformers 5 holds them.
#   MODEL=~/Qwen3-30B-A3B graftfs mount examples/stack-experts.yaml /mnt/stacked
from: ${MODEL}
steps:
  - stack: {"*.experts.{i}.{projection}.weight": "*.experts.{projection}"}
  # Axis 0 is now the expert, so the output features are on axis 1.
  - concat:
      tensors: ["*.experts.gate_proj", "*.experts.up_proj"]
      into: "*.experts.gate_up_proj"
      axis: 1
