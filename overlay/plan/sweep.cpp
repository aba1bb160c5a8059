#include "overlay/plan/sweep.h"

#include <re2/re2.h>

#include "overlay/recipe/numbers.h"
#include "overlay/recipe/paths.h"

namespace graftfs {
namespace {

std::vector<Node> folder_names(const Node& given, const Path& base, Watched& watched,
                               Journal& journal) {
  given.allow_keys({"folders"});
  const Node& pattern = given.at("folders");
  std::vector<Node> names;
  const std::string glob = local_path(pattern, pattern.text());
  const auto find = [&] { return watched.whole_folders({base, glob}); };
  for (const std::string& name :
       journal.recall({"folders", glob}, find, Journal::Holds::UntilReload))
    names.push_back(pattern.with_text(name));
  return names;
}

std::vector<Node> listed_values(const Node& given) {
  static const RE2 ranges(R"(\d+(-\d+)?( *, *\d+(-\d+)?)*)");
  if (!given.is_list() && RE2::FullMatch(given.text(), ranges)) {
    std::vector<Node> numbers;
    for (const uint64_t number : numbers_of(given, 0, "value"))
      numbers.push_back(Node::of_plain(std::to_string(number), "").placed_at(given));
    return numbers;
  }
  if (given.is_scalar() && given.text().find(',') != std::string::npos)
    given.refuse("write several values as a list, as [{}]", given.text());
  if (given.items().empty()) given.refuse("this list has no values");
  return given.items();
}

}  // namespace

Sweep read_sweep(const Node& each, const Variables& settings, const Path& base, Watched& watched,
                 Journal& journal) {
  Sweep sweep{{Variables()}};
  for (const auto& [key, own] : each.entries()) {
    const std::string& name = variable_name(key);
    const Node& given = settings.contains(name) ? settings.at(name) : own;
    sweep.has_folders |= own.is_map() || given.is_map();
    const std::vector<Node> values =
        given.is_map() ? folder_names(given, base, watched, journal) : listed_values(given);
    if (sweep.combinations.size() * values.size() > kMaxViews)
      key.refuse("this makes {} views, and a recipe may have {}",
                 sweep.combinations.size() * values.size(), kMaxViews);
    for (const Variables& earlier : std::exchange(sweep.combinations, {}))
      for (const Node& value : values)
        sweep.combinations.emplace_back(earlier).emplace(name, value);
  }
  return sweep;
}

}  // namespace graftfs
