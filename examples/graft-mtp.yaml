# Restores the base model's multi-token prediction (MTP) head to a finetune, for speculative
# decoding, and shows the result in BF16 and in NVFP4.
#
#   FINETUNE=$PWD/finetune BASE=Qwen/Qwen3.6-27B graftfs mount graft-mtp.yaml mnt
views:
  bf16:
    from: ${FINETUNE}
    steps:
      - expect: {lacks: &mtp 're:(?i).*(mtp\.|nextn).*'}
      # Both models must have an index, because it lists what a complete download contains.
      - expect:
          equal:
            - [&own {$ref: "model.safetensors.index.json#/weight_map", from: "${FINETUNE}"}, *own]
            - [&base {<<: *own, from: "${BASE}"}, *base]
      - graft:
          from: ${BASE}
          tensors: *mtp
          config: [mtp_num_hidden_layers, mtp_use_dedicated_embeddings]

  nvfp4:
    from: view:bf16
    steps:
      # The vision tower, embedding, output head and norms stay in BF16 by default.
      - quantize: {scheme: nvfp4, skip: [*mtp, "*.linear_attn.*"]}
