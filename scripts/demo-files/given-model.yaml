views:
  donor:                     # the model's first layer under other names
    from: ${MODEL}
    steps:
      - keep: "*.0.*"
      - rename: {"*": "donor.*"}
  model:
    from: ${MODEL}
    steps:
      - strip: "*.0.*"
      - graft: {from: "view:donor", tensors: "donor.*"}
      - rename: {"donor.*": "*"}
      - quantize: mlx-q4
