views:
  a/b: &first
    from: {path: ./model, pins: "pins.json#/files"}
    steps: &steps
      - strip: ["mtp.*", 're:a\d']
        optional: true
      - config: {set: {a: .inf, b: 007, c: !!str 1, d: ~, e: -1.5e3}}
    output: {shard_size: 1.5GiB, index: always, stem: x, container: npy, metadata: {format: pt}}
  ".":
    <<: *first
    steps: [*steps, dequantize]
