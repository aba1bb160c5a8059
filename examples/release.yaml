# Six GGUF files of one model and their card, in one folder that can be uploaded as it is.
#   MODEL=$PWD/tuned IMATRIX=$PWD/imatrix.gguf graftfs mount examples/release.yaml /mnt/release
views:
  "${q}":
    each: {q: [q8_0, q5_k_m, q4_k_m, iq4_xs, q3_k_m, q2_k]}
    from: ${MODEL}
    steps: [{quantize: {scheme: "gguf-${q}", imatrix: "${IMATRIX}"}}]
    output: {folder: ".", stem: "Tuned-${q}", shard_size: 48GB, card: true}
