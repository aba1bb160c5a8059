views:
  "t-${t}/${scheme}":
    each: {t: [0, 0.5], scheme: [fp8, mlx-q4]}
    from:
      merge_method: slerp
      base_model: ./base
      models: [{model: ./tuned}]
      parameters: {t: "${t}"}
    steps:
      - quantize: ${scheme}
  "${step}":
    each: {step: {folders: "./run/*"}}
    from: ./run/${step}
