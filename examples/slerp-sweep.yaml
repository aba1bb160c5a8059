# Five points on the arc from one model to another, each a folder of the mount.
#   FIRST=HuggingFaceTB/SmolLM2-135M SECOND=HuggingFaceTB/SmolLM2-135M-Instruct \
#     graftfs mount examples/slerp-sweep.yaml /mnt/sweep
views:
  "t-${t}":
    each: {t: [0, 0.25, 0.5, 0.75, 1]}
    from:
      merge_method: slerp
      base_model: ${FIRST}
      models: [{model: "${SECOND}"}]
      parameters: {t: "${t}"}
