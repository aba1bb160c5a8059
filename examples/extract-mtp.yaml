# Only the multi-token prediction (MTP) tensors of a model, as FastDeploy loads them. MODEL needs
# its index and the shards that hold those tensors; the others need not be downloaded.
#
#   MODEL=$PWD/ernie graftfs mount extract-mtp.yaml mnt
from: ${MODEL}
steps:
  - keep: "*mtp*"
  - files: {drop: "*", optional: true}
output:
  stem: model
  index: always
  metadata: {format: np}
