#compdef graftfs
# Commands and flags come from the program's own --help, so they cannot go stale.
local -a choices command=($words[2])
[[ $command != cache ]] || command=($words[2,3])
case $words[CURRENT-1] in
  --quantize)
    compadd fp8 fp8-block w8a16 w4a16 nvfp4 mxfp4 mlx-{q2,q3,q4,q5,q6,q8,mxfp4,nvfp4,mxfp8} \
      gguf-{bf16,f16,q8_0,q6_k,q5_k_m,q4_k_m,q4_k_s,q4_0} ;;
  --cast) compadd f32 f16 bf16 ;;
  --for) compadd transformers vllm sglang mlx-lm llama.cpp ;;
  --sort) compadd name change ;;
  --log-level) compadd debug info warning error ;;
  *)
    if ((CURRENT == 2)); then
      choices=(${(f)"$($words[1] --help | sed -n '/^Subcommands:/,/^$/s/^  \([a-z]*\)\(, [a-z]*\)*  */\1:/p')"} 'help:Explain a command or a step')
      _describe command choices
    elif ((CURRENT == 3)) && [[ $words[2] == cache ]]; then
      compadd ls prune
    elif [[ $PREFIX == -* ]]; then
      compadd -- ${(f)"$($words[1] $command --help 2>/dev/null | grep -oP '^  (-\w,)?\K--?[a-z-]+(?= )')"}
    else
      _files
    fi ;;
esac
