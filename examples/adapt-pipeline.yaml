# An SDXL pipeline with a LoRA of Diffusers or kohya merged into each part that it adapts. The whole
# mount loads with DiffusionPipeline.from_pretrained. For another pipeline, change the parts.
#   PIPELINE=~/sdxl ADAPTER=~/style.safetensors graftfs mount examples/adapt-pipeline.yaml /mnt/styled
views:
  # Everything else, as it is: model_index.json, the VAE, the tokenizers and the scheduler.
  ".":
    steps:
      - files: {from: "${PIPELINE}", drop: ["unet/*", "text_encoder/*", "text_encoder_2/*"]}
  unet:
    from: ${PIPELINE}/unet
    steps:
      - lora: {from: "${ADAPTER}", part: unet}
  "${encoder}":
    each: {encoder: [text_encoder, text_encoder_2]}
    from: ${PIPELINE}/${encoder}
    steps:
      # Many adapters leave the text encoders alone.
      - lora: {from: "${ADAPTER}", part: "${encoder}"}
        optional: true
