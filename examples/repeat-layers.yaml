# Deepens a model of 30 layers to 38 by running layers 8 to 15 twice. This uses no disk space.
#   MODEL=~/SmolLM2-135M-Instruct graftfs mount examples/repeat-layers.yaml /mnt/deeper
from: ${MODEL}
steps:
  # Check the layer count: the order below would silently drop the last layers of a deeper model.
  - expect:
      equal: [[{$ref: "config.json#/num_hidden_layers", from: "${MODEL}"}, 30]]
  - layers: "0-15,8-29"
