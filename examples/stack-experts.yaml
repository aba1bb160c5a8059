# Turns three tensors per expert into two per layer, the layout that transformers 5 uses.
#   MODEL=~/Qwen3-30B-A3B graftfs mount examples/stack-experts.yaml /mnt/stacked
from: ${MODEL}
steps:
  - stack: {"*.experts.{i}.{projection}.weight": "*.experts.{projection}"}
  # Axis 0 is now the expert, so the output features are on axis 1.
  - concat:
      tensors: ["*.experts.gate_proj", "*.experts.up_proj"]
      into: "*.experts.gate_up_proj"
      axis: 1
