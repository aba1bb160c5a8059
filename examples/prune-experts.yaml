# A mixture of experts with only the first four or six of each layer, to see what each size costs.
#   MODEL=~/moe graftfs mount examples/prune-experts.yaml /mnt/pruned
views:
  "experts-0-${last}":
    each: {last: [3, 5]}
    from: ${MODEL}
    steps:
      - experts: {keep: "0-${last}"}
