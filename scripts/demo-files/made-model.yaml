views:
  model:
    from: ./finetune
    steps:
      - rename: {"_orig_mod.*": "*"}
      - strip: "visual.*"
      - graft: {from: ./base, tensors: "mtp.*", config: [mtp_num_hidden_layers]}
      - quantize: mlx-q4
