# The mean of two finetunes of one base. The config and tokenizer come from the first.
#   FIRST=~/run-a SECOND=~/run-b graftfs mount examples/average.yaml /mnt/soup
from: ${FIRST}
steps:
  # The first model gets the remaining blend weight: 1 - 0.5.
  - blend: {with: {"${SECOND}": 0.5}}
