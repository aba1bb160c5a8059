# Converts a dense Qwen3.5 model to 4-bit MLX, with its vision tower left as it is. PINS lists the
# SHA-256 of each shard. `export --manifest` also records the hash of every file that it writes.
#
#   MODEL=$PWD/qwen PINS=$PWD/qwen.sha256 graftfs mount qwen3.5-to-mlx.yaml mnt
views:
  q4:
    from: &model {path: "${MODEL}", pins: "${PINS}"}
    steps:
      # The config keeps its MTP keys for the mtp view below, so `plan` warns of a missing head.
      - strip: {tensors: "mtp.*", optional: true}
      # As mlx-vlm's sanitize does: rename, put channels last, and add 1 to the norm weights.
      - rename:
          "model.language_model.*": "language_model.model.*"
          "model.visual.*": "vision_tower.*"
          lm_head.weight: language_model.lm_head.weight
        optional: true
      - expect:
          only:
            - "vision_tower.*"
            - &matrices 're:language_model\..*(mlp\.(gate|up|down)_proj|self_attn\.[qkvo]_proj|linear_attn\.(in_proj_(qkv|[zab])|out_proj)|embed_tokens|lm_head)\.weight'
            - &norms 're:language_model\.(model\.norm|.*\.(input_layernorm|post_attention_layernorm|[qk]_norm))\.weight'
            - 're:language_model\..*\.linear_attn\.(norm\.weight|conv1d\.weight|A_log|dt_bias)'
          # Rejects a model that is already converted, whose norms would get 1 added twice.
          shape: {"*.conv1d.weight": [null, 1, null]}
      - permute: {tensors: "*.conv1d.weight", axes: [0, 2, 1]}
      - permute: {tensors: "*.patch_embed.proj.weight", axes: [0, 2, 3, 4, 1], optional: true}
      - add: {tensors: *norms, value: 1}
      - quantize: {scheme: mlx-q4, group_size: 64, tensors: *matrices}
      - files:
          keep: [config.json, tokenizer.json, tokenizer_config.json, chat_template.jinja,
                 generation_config.json, preprocessor_config.json, video_preprocessor_config.json]
          optional: true
    output: {shard_size: 512MiB, index: always}

  # The MTP head, unchanged, in a folder of its own: some MLX loaders take any `mtp.` name beside
  # the weights as a sign that the model is not yet converted.
  mtp:
    from: *model
    steps:
      - keep: "mtp.*"
      - files: {keep: config.json}
