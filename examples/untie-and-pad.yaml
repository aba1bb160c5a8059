# Unties the output head from the embedding, and adds 128 trainable tokens to the model's 49,152.
#   MODEL=~/SmolLM2-135M-Instruct graftfs mount examples/untie-and-pad.yaml /mnt/padded
from: ${MODEL}
steps:
  - expect: {shape: {model.embed_tokens.weight: [49152, null]}}
  # This also clears tie_word_embeddings.
  - copy: {model.embed_tokens.weight: lm_head.weight}
  # This also sets vocab_size. The new rows are zeros, so a new token's logit is 0 until trained.
  - resize: {tensors: [model.embed_tokens.weight, lm_head.weight], size: 49280}
