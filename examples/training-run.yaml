# Each checkpoint of a training run in BF16, without its optimizer state, as soon as it is saved.
#   RUN=~/out graftfs mount examples/training-run.yaml /mnt/run --watch
views:
  "${checkpoint}":
    each: {checkpoint: {folders: "${RUN}/checkpoint-*"}}
    from: ${RUN}/${checkpoint}
    steps:
      - cast: bf16
