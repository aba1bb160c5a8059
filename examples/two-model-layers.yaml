# The first 24 layers of one model, then the last 24 of another of 32. Nothing is computed.
#   FIRST=~/run-a SECOND=~/run-b graftfs mount examples/two-model-layers.yaml /mnt/deeper
from:
  merge_method: passthrough
  slices:
    - sources: [{model: "${FIRST}", layer_range: [0, 24]}]
    - sources: [{model: "${SECOND}", layer_range: [8, 32]}]
