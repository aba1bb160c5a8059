# The language model of a Qwen3.5 vision-language checkpoint, as a model of its own.
#   MODEL=~/Qwen3.5-27B graftfs mount examples/text-only.yaml /mnt/text
from: ${MODEL}
steps:
  - strip: "model.visual.*"
  - strip: "mtp.*"
    optional: true
  - rename: {"model.language_model.*": "model.*"}
  - expect: {only: ["model.layers.*", model.embed_tokens.weight, model.norm.weight, lm_head.weight]}
  - config:
      root: text_config
      set:
        architectures: [Qwen3_5ForCausalLM]
        # This flag is outside text_config, so `root: text_config` would drop it.
        tie_word_embeddings:
          {$ref: "config.json#/tie_word_embeddings", from: "${MODEL}", default: false}
      drop: [mtp_num_hidden_layers]
  - files: {drop: "*preprocessor_config.json"}
    optional: true
