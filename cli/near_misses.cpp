#include "cli/near_misses.h"

#include <fmt/format.h>

#include "base/text.h"
#include "overlay/steps/floats.h"
#include "overlay/steps/step.h"

namespace graftfs {

std::vector<std::string> words_for_help(const CLI::App& app, std::vector<std::string> topics) {
  if (topics.empty() || topics[0].starts_with('-') || topics[0] == "help") return {"--help"};
  std::vector<std::string_view> names;
  for (const CLI::App* command : app.get_subcommands({})) {
    names.push_back(command->get_name());
    if (!command->check_name(topics[0])) continue;
    topics.emplace_back("--help");
    return topics;
  }
  for (const Step& step : all_steps())
    if (names.emplace_back(step.name) == topics[0]) return {"steps", topics[0]};
  fail("help: no command or step is called '{}'{}", topics[0], suggestion(topics[0], names));
}

void refuse_unknown_flag(const CLI::App& app) {
  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) command = command->get_subcommands().front();
  std::vector<std::string> flags;
  for (const CLI::Option* option : command->get_options())
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  for (const std::string& word : app.remaining(true)) {
    // `--dequantize` may stand before the target, so it takes no word after it.
    if (const CLI::Option* decoding = command->get_option_no_throw("--dequantize");
        decoding != nullptr && decoding->count() > 0 && float_dtype_named(word))
      fail("write --dequantize={0}, with '=', to give it the dtype {0}", word);
    const std::string flag = word.substr(0, word.find('='));
    if (!flag.starts_with('-') || flag == "--" || flag == "-") continue;
    std::vector<std::string_view> owners;
    for (const CLI::App* other : app.get_subcommands({}))
      if (other->get_option_no_throw(flag) != nullptr) owners.push_back(other->get_name());
    if (!owners.empty())
      fail("{} has no {}, which goes with {}", command->get_name(), flag, fmt::join(owners, ", "));
    const std::string_view name = std::string_view(flag).substr(flag.starts_with("--") ? 2 : 1);
    for (const Step& step : all_steps())
      if (step.name == name && command->get_option_no_throw("--step") != nullptr &&
          std::ranges::count(flags, fmt::format("--{}", name)) == 0)
        fail("unknown flag '{}'; give that step as in --step '{}: {}'", flag, name, step.example);
    fail("unknown flag '{}'{}", flag, suggestion(flag, {flags.begin(), flags.end()}));
  }
}

}  // namespace graftfs
