# Splits MOSS-TTS for its llama.cpp back end: a standalone Qwen3 model, and the embedding
# tables and output heads as F16 arrays. OUT is the folder that the metadata file points to.
#
#   MODEL=$PWD/MOSS-TTS OUT=$PWD/mnt graftfs mount extract-moss-tts.yaml mnt
views:
  qwen3_backbone:
    from: ${MODEL}
    steps:
      - keep: ["language_model.*", lm_heads.0.weight]
      - rename: {"language_model.*": "model.*", lm_heads.0.weight: lm_head.weight}
      - config:
          root: language_config
          set: {architectures: [Qwen3ForCausalLM], model_type: qwen3}
          default:
            torch_dtype: bfloat16
            transformers_version:
              {$ref: "config.json#/transformers_version", from: "${MODEL}", default: "4.57.1"}
          drop: [_name_or_path]
      - files:
          keep: [config.json, tokenizer.json, tokenizer_config.json, special_tokens_map.json,
                 added_tokens.json, merges.txt, vocab.json]
          optional: true
    output: {shard_size: 5GiB}

  embeddings:
    from: ${MODEL}
    steps:
      - keep: [language_model.embed_tokens.weight, "emb_ext.{n}.weight"]
      - rename: {"language_model.{p}.weight": "{p}", "emb_ext.{n}.weight": "emb_ext_{n:02}"}
      - &arrays [cast: f16, files: {drop: "*"}]
    output: {container: npy}

  lm_heads:
    from: ${MODEL}
    steps:
      - keep: "lm_heads.{n}.weight"
      - rename: {lm_heads.0.weight: lm_head_text, "lm_heads.{n}.weight": "lm_head_audio_{n-1:02}"}
      - *arrays
    output: {container: npy}

  .:
    steps:
      - config:
          file: extraction_meta.json
          set:
            source_model: {$path: "${MODEL}"}
            n_vq: {$ref: "config.json#/n_vq", from: "${MODEL}", default: 32}
            hidden_size: {$ref: "config.json#/language_config/hidden_size", from: "${MODEL}"}
            vocab_size: {$ref: "config.json#/language_config/vocab_size", from: "${MODEL}"}
            audio_vocab_size: {$ref: "config.json#/audio_vocab_size", from: "${MODEL}", default: 1024}
            backbone_dir: {$path: "${OUT}/qwen3_backbone"}
            embedding_dir: {$path: "${OUT}/embeddings"}
            lm_head_dir: {$path: "${OUT}/lm_heads"}
            moss_config: {$ref: "config.json#", from: "${MODEL}"}
