# Repairs a checkpoint saved from a torch.compile wrapper, whose tensor names loaders do not know.
#   MODEL=~/checkpoint-500 graftfs mount examples/remove-orig-mod.yaml /mnt/fixed
from: ${MODEL}
steps:
  # The wrapper may be around the whole model or around each layer.
  - rename: {"*_orig_mod.*": "**"}
  - expect: {lacks: "*_orig_mod.*"}
