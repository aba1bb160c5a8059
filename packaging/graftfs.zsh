#compdef graftfs
# Commands, flags and their values come from the program's own --help, so they cannot go stale.
local -a choices command=($words[2])
local flag=$words[CURRENT-1]
[[ $command != cache ]] || command=($words[2,3])
if ((CURRENT == 2)); then
  choices=(${(f)"$($words[1] --help | sed -n '/^Subcommands:/,/^$/s/^  \([a-z]*\)\(, [a-z]*\)*  */\1:/p')"} 'help:Explain a command, a step or a topic')
  _describe command choices
elif ((CURRENT == 3)) && [[ $words[2] == cache ]]; then
  compadd ls prune
elif [[ $PREFIX == -* ]]; then
  compadd -- ${(f)"$($words[1] $command --help 2>/dev/null | grep -oP '^  (-\w,)?\K--?[a-z-]+(?= )')"}
else
  [[ $flag != --* || $flag == *[^a-z-]* ]] || choices=($($words[1] $command --help 2>/dev/null |
    grep -ozP "\\n  $flag (.*\\n   +)?.*One of \\K([^\\s,]+,\\s+)*\\S+" | tr ',\0' '  '))
  if (($#choices)); then compadd $choices; else _files; fi
fi
