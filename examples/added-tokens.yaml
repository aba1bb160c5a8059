# Merges a chat model that has added tokens with a finetune that lacks them. Rows are matched by
# token, and the new ones come from the chat model alone, with its tokenizer and chat template.
#   BASE=~/base CHAT=~/chat OTHER=~/math graftfs mount examples/added-tokens.yaml /mnt/merged
from:
  merge_method: ties
  base_model: ${BASE}
  models:
    - model: ${CHAT}
    - model: ${OTHER}
  parameters: {weight: 0.5, density: 0.5}
  tokenizer_source: ${CHAT}
