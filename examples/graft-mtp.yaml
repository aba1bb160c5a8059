# Gives a finetune back the multi-token prediction (MTP) head of its base model, for speculative
# decoding, and shows the result in BF16 and in NVFP4.
#
#   FINETUNE=$PWD/finetune BASE=Qwen/Qwen3.6-27B graftfs mount graft-mtp.yaml mnt
views:
  bf16:
    from: ${FINETUNE}
    steps:
      - expect: {lacks: &mtp 're:(?i).*(mtp\.|nextn).*'}
      # Both models must have an index, which says what a whole download holds.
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
