# One base with each of the adapters in a folder, and with two of them together.
#   BASE=~/base ADAPTERS=~/adapters graftfs mount examples/several-adapters.yaml /mnt/adapted \
#     --set first=math --set second=code
views:
  "${adapter}":
    each: {adapter: {folders: "${ADAPTERS}/*"}}
    from: ${BASE}
    steps:
      - lora: ${ADAPTERS}/${adapter}
  "${first}-and-${second}":
    from: ${BASE}
    steps:
      - lora: {from: "${ADAPTERS}/${first}", scale: 0.5}
      - lora: {from: "${ADAPTERS}/${second}", scale: 0.5}
