#include "overlay/plan/recipe.h"

#include <fcntl.h>
#include <re2/re2.h>
#include <unistd.h>

#include <algorithm>

#include "base/text.h"
#include "overlay/mergekit/config.h"
#include "overlay/plan/step_flags.h"
#include "overlay/plan/thin_record.h"
#include "overlay/source/file_names.h"
#include "overlay/steps/step.h"

namespace graftfs {
namespace {

inline constexpr size_t kMaxViews = 1000;

struct Sweep {
  std::vector<Variables> combinations;  // The last name varies fastest.
  bool has_folders = false;
};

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

// A name that `settings` has takes its values from there. Patterns start at `base`.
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

constexpr uint64_t kMaxRecipeBytes = 4 * kMiB;
constexpr size_t kMaxSteps = 1000;
constexpr auto kUntilReload = Journal::Holds::UntilReload;

std::vector<std::string_view> container_names() {
  std::vector<std::string_view> names;
  for (const Container* container : kContainers) names.push_back(container->name);
  return names;
}

uint64_t parse_shard_size(const Node& size) {
  const std::string& text = size.text();
  return with_place(size.place() + (size.place() == "--shard-size" ? "" : ": shard_size"), [&] {
    if (const uint64_t bytes = parse_size(text)) return bytes;
    fail("it must be more than zero");
  });
}

// Returns "" for the top folder.
std::string parse_output_folder(const Node& given) {
  static const RE2 reserved(fmt::format(
      "(?s)(.*/)?({}(-export)?|{}|{})(/.*)?", RE2::QuoteMeta(std::string(kInspectionFolder)),
      RE2::QuoteMeta(std::string(kManifestFile)), RE2::QuoteMeta(std::string(kThinRecordFile))));
  const std::string& text = given.text();
  Path folder;
  for (const std::string_view part : split_at(text, "/"))
    if (!part.empty() && part != ".") folder /= part;
  if (text.empty() || text.starts_with('/') || *Path(text).begin() == "~" ||
      !(folder.empty() || is_plain_relative_path(folder.native())))
    given.refuse(
        "folder '{:.300}' is no path inside the mount or export; use one such as '.' or 'a/b'",
        text);
  if (RE2::FullMatch(folder.native(), reserved))
    given.refuse("folder '{}' has a name that graftfs keeps for itself; choose another", text);
  return folder;
}

OutputOptions parse_output(const Node& given) {
  const Node output = bind_keys(given, document_keys().output);
  OutputOptions options{.always_index = output.at("index").text() == "always",
                        .one_file = output.at("index").text() == "never"};
  for (const Container* container : kContainers)
    if (const Node* name = output.find("container");
        name != nullptr && container->name == name->text())
      options.container = container;
  if (const Node* size = output.find("shard_size")) options.shard_size = parse_shard_size(*size);
  if (const Node* stem = output.find("stem")) {
    if (!is_valid_stem(stem->text())) stem->refuse("stem '{}' is not a file name", stem->text());
    options.stem = stem->text();
  }
  if (const Node* folder = output.find("folder")) options.folder = parse_output_folder(*folder);
  options.card = output.at("card").boolean();
  return options;
}

// A lost colon or indent makes a step look like an unknown one.
void refuse_unless_step(const Node& name, const Node& item) {
  const std::string& first = (item.is_map() ? item.entries().front().first : item).text();
  const std::string word = first.substr(0, first.find_first_of(" :="));
  const auto meant = std::ranges::find(all_steps(), word, &Step::name);
  if (meant != all_steps().end() && std::ranges::count(all_steps(), name.text(), &Step::name) == 0)
    name.refuse("{}", meant->with_right_form(fmt::format("unknown step '{}'", name.text())));
  find_step(name);
}

StepCall parse_step(const Node& item) {
  if (item.is_scalar()) {
    refuse_unless_step(item, item);
    return {item, Node::of_map({}, item.place())};
  }
  const Node rest = item.without("optional");
  if (rest.entries().empty()) item.refuse("this step has no name");
  for (const auto& entry : rest.entries()) refuse_unless_step(entry.first, rest);
  if (rest.entries().size() > 1) {
    const Node& second = rest.entries()[1].first;
    second.refuse("'{}' is a step of its own; start it with '- '", second.text());
  }
  const auto& [name, arguments] = rest.entries().front();
  StepCall call{name, arguments.without("optional")};
  for (const Node* optional : {item.find("optional"), arguments.find("optional")})
    call.optional |= optional != nullptr && optional->boolean();
  return call;
}

// Lists inside the list are flattened, so that an alias can stand for several steps.
void parse_steps(const Node& steps, std::vector<StepCall>& calls) {
  for (const Node& item : steps.items()) {
    if (item.is_list()) {
      parse_steps(item, calls);
    } else if (!item.is_null()) {
      if (calls.size() == kMaxSteps) item.refuse("a view may have at most {} steps", kMaxSteps);
      calls.push_back(parse_step(item));
    }
  }
}

ViewRecipe parse_view(std::string name, const Node& body) {
  bind_keys(body, document_keys().view);
  ViewRecipe view{.name = std::move(name), .body = body};
  if (const Node* from = body.find("from")) view.from = *from;
  if (const Node* steps = body.find("steps")) parse_steps(*steps, view.steps);
  if (const Node* output = body.find("output"); output != nullptr && !output->is_null()) {
    view.output = parse_output(*output);
    if (const Node* metadata = output->find("metadata")) view.metadata = *metadata;
  }
  if (const Node* loader = body.find("for")) view.loader = loader_named(loader->text());
  if (const Node* codes = body.find("allow"))
    for (const Node& code : codes->items()) view.allowed.push_back(code.text());
  if (const Node* given = body.find("architecture"); given != nullptr && !given->is_null())
    view.architecture = bind_keys(*given, document_keys().architecture);
  return view;
}

void add_flag_steps(ViewRecipe& view, Node steps) {
  const size_t own = view.steps.size();
  parse_steps(steps, view.steps);
  for (size_t i = own; i < view.steps.size(); ++i) view.steps[i].follows_recipe = true;
  view.flag_steps = std::move(steps);
}

void add_views(const Node& key, const Node& body, Expander& expander, Recipe& recipe,
               Journal& journal) {
  const Node* each = body.find("each");
  Sweep sweep{{Variables()}};
  if (each != nullptr) {
    sweep = read_sweep(expander.expand(*each, recipe.settings), recipe.settings, recipe.base,
                       recipe.watched, journal);
    for (const auto& [name, values] : each->entries()) recipe.unused_settings.erase(name.text());
  }
  if (recipe.views.size() + sweep.combinations.size() > kMaxViews)
    key.refuse("a recipe has from 1 to {} views", kMaxViews);
  const Node rest = body.without("each");
  for (Variables& variables : sweep.combinations) {
    variables.insert(recipe.settings.begin(), recipe.settings.end());
    const std::string name = expander.expand(key, variables).text();
    if (name != "." && (!is_plain_relative_path(name) || is_reserved_path(name)))
      key.refuse("a view cannot be called '{}'; use a folder name such as 'a' or 'a/b'", name);
    if (std::ranges::count(recipe.views, name, &ViewRecipe::name) > 0)
      key.refuse(
          "two views would be called '{}'; use each name of `each` in the view's own, as in "
          "\"w-${{w}}\"",
          name);
    ViewRecipe& view =
        recipe.views.emplace_back(parse_view(name, expander.expand(rest, variables)));
    if (!recipe.flag_steps.is_null())
      add_flag_steps(view, expander.expand(recipe.flag_steps, variables));
    view.variables = std::move(variables);
    view.is_of_folders = sweep.has_folders;
    view.each_scalar([&](const Node& word) {
      recipe.needs_names |= contains_any(lower_case(word.text()), {"gguf", "mmproj"});
    });
  }
}

}  // namespace

std::vector<std::string_view> loader_names() {
  std::vector<std::string_view> names(kLoaders.size());
  std::ranges::transform(kLoaders, names.begin(), &LoaderNames::in_recipe);
  return names;
}

Loader loader_named(std::string_view name) {
  return std::ranges::find(kLoaders, name, &LoaderNames::in_recipe)->loader;
}

const DocumentKeys& document_keys() {
  static const DocumentKeys keys{
      .view = {{"from", Takes::Source, kOptional, "the model to start from"},
               {"steps", Takes::Steps, kOptional, "the changes, in order"},
               {"output", Takes::Output, kOptional, "how the result is laid out in files"},
               {"for", Takes::Text, kOptional, "who will load the view", loader_names(), "loader"},
               {"allow", Takes::Texts, kOptional, "refusals that are only to be warnings",
                allowable_codes(), "code", false, "help codes"},
               {"architecture", Takes::Architecture, kOptional, "what graftfs should know of it"},
               {"each", Takes::Map, kOptional, "names with several values, for a view of each"}},
      .output =
          {{"container", Takes::Text, kOptional, "the file format, if not the model's own",
            container_names()},
           {"shard_size", Takes::Text, kOptional, "the largest shard, such as 5GB"},
           {"index", Takes::Text, "auto", "when to write an index", {"auto", "always", "never"}},
           {"stem", Takes::Text, kOptional, "what the names of the shards start with"},
           {"folder", Takes::Text, kOptional, "where its files appear, in place of its name"},
           {"card", Takes::Boolean, "false", "whether its folder gets a README.md for the Hub"},
           {"metadata", Takes::Map, kOptional,
            "the shards' __metadata__, or keys of GGUF to set or drop"}},
      .source = {{"path", Takes::Text, kRequired, "a folder, a file or a Hub model"},
                 {"pins", Takes::Text, kOptional, "a file with the SHA-256 of each of its files"},
                 {"base", Takes::Source, kOptional,
                  "the model whose names, dtypes, config and other files it is shown with"},
                 {"dtype", Takes::Text, kOptional, "with `base`, a dtype in place of the base's",
                  dtype_key(kOptional).choices, "dtype", true}},
      .architecture = {
          {"like", Takes::Text, kOptional, "a model_type whose facts hold for this model"},
          {"linear", Takes::Patterns, kOptional, "linear layers, whatever their names suggest"},
          {"transposed", Takes::Patterns, kOptional, "weights stored as [inputs, outputs]"},
          {"embedding", Takes::Patterns, kOptional, "embedding tables"},
          {"bare", Takes::Patterns, kOptional, "matrices of modules that are not linear layers"},
          {"router", Takes::Patterns, kOptional, "the routers of experts"},
          {"output_head", Takes::Patterns, kOptional, "output heads"},
          {"tower", Takes::Patterns, kOptional, "the tensors of vision and audio towers"},
          {"mtp", Takes::Patterns, kOptional, "the tensors of MTP heads"},
          {"by_layer", Takes::Patterns, kOptional, "tensors with a block of rows for each layer"},
          {"by_layer_columns", Takes::Patterns, kOptional, "the same for columns"},
          {"by_expert", Takes::Patterns, kOptional, "tensors with a row for each expert"},
          {"ties", Takes::Texts, kOptional, "the embedding, and the tensors that share it"},
          {"renames", Takes::Renames, kOptional, "the names that tensors have in memory"}}};
  return keys;
}

Node body_with_flags(const ViewRecipe& view) {
  const auto text = [](std::string_view word) { return Node::of_text(std::string(word), ""); };
  Node body = Node::of_map({}, "");
  for (const auto& [key, value] : view.body.entries())
    if (!is_one_of(key.text(), {"for", "allow"}))
      body.add(key.text(), is_merge_config(value) ? without_ignored_keys(value) : value);
  if (view.loader)
    body.add("for",
             text(std::ranges::find(kLoaders, *view.loader, &LoaderNames::loader)->in_recipe));
  std::vector<Node> codes;
  for (const std::string& code : std::set(view.allowed.begin(), view.allowed.end()))
    codes.push_back(text(code));
  if (!codes.empty()) body.add("allow", Node::of_list(std::move(codes), ""));
  const Node* given = body.find("output");
  const Node* size = given != nullptr ? given->find("shard_size") : nullptr;
  if (view.output.shard_size &&
      (size == nullptr || parse_shard_size(*size) != view.output.shard_size)) {
    Node output =
        given != nullptr && given->is_map() ? given->without("shard_size") : Node::of_map({}, "");
    output.add("shard_size", text(std::to_string(*view.output.shard_size)));
    body = body.without("output");
    body.add("output", std::move(output));
  }
  return body;
}

bool has_recipe_ending(const Path& path) {
  return is_one_of(lower_case(path.extension().native()), {".yaml", ".yml", ".json"});
}

Node read_yaml(const Path& path, const std::string& label, Journal& journal) {
  return Node::parse(journal.read_file(path, kMaxRecipeBytes, kUntilReload), label);
}

void parse_views(Recipe& recipe, Journal& journal) {
  const Node& document = recipe.document;
  if (document.is_null() || document.entries().empty())
    document.refuse("the recipe is empty; it needs `from` or `views`");
  if (document.find("models") != nullptr || document.find("slices") != nullptr)
    document.refuse("if this is a mergekit config, it needs a `merge_method`");
  if (const Node* each = document.find("each"))
    each->refuse("`each` belongs in one of the `views`, with a name such as \"w-${{w}}\"");
  for (const auto& [name, value] : recipe.settings) recipe.unused_settings.insert(name);
  std::vector<std::string_view> keys{"views"};
  for (const RecipeKey& key : document_keys().view) keys.push_back(key.name);
  document.allow_keys(keys);
  Expander expander;
  if (const Node* listed = document.find("views")) {
    for (const auto& [key, value] : document.entries())
      if (key.text() != "views") key.refuse("'{}' belongs inside one of the `views`", key.text());
    if (listed->entries().empty() || listed->entries().size() > kMaxViews)
      listed->refuse("a recipe has from 1 to {} views", kMaxViews);
    for (const auto& [key, body] : listed->entries())
      add_views(key, body, expander, recipe, journal);
  } else {
    add_views(Node::of_text(".", document.place()), document, expander, recipe, journal);
  }
  for (const std::string& name : expander.used()) recipe.unused_settings.erase(name);
}

std::optional<std::string> read_piped_recipe(const std::string& name) {
  int fd = STDIN_FILENO;
  if (name != "-" && name != "/dev/stdin" &&
      !RE2::FullMatch(name, R"(/(?:dev|proc/self)/fd/(\d+))", &fd))
    return std::nullopt;
  const File file =
      File::adopt(::fcntl(fd, F_DUPFD_CLOEXEC, 0), name == "-" ? "standard input" : name);
  if (S_ISDIR(file.status().st_mode)) return std::nullopt;
  return read_rest(file, kMaxRecipeBytes);
}

Recipe read_recipe(const Target& target, Journal& journal, Watched watched) {
  Recipe recipe{.base = target.working_folder,
                .working_folder = target.working_folder,
                .settings = parse_assignments(target.assignments),
                .watched = std::move(watched)};
  std::optional<Node> given;
  const Path path = target.working_folder / target.name;
  const std::string label = target.piped_recipe ? "recipe" : target.name;
  if (target.piped_recipe) {
    given = Node::parse(*target.piped_recipe, label);
  } else if (const auto thin = find_thin_record(path, journal)) {
    if (target.flags.empty() && target.assignments.empty() && !target.shard_size)
      recipe.thin = thin;
  } else if (!is_url(target.name) && has_recipe_ending(path) &&
             !journal.is_directory(path, kUntilReload)) {
    recipe.watched.add_file(path);
    given = read_yaml(path, label, journal);
  }
  recipe.is_of_flags = !given || is_merge_config(*given);
  if (recipe.is_of_flags) {
    recipe.document =
        document_of_flags(target, target.piped_recipe ? given : std::nullopt, journal);
  } else {
    if (!target.flags.empty()) recipe.flag_steps = steps_after_recipe(target, journal);
    recipe.document = *given;
    if (!target.piped_recipe) recipe.base = recipe.file.emplace(path).parent_path();
  }
  parse_views(recipe, journal);
  for (ViewRecipe& view : recipe.views) {
    if (target.loader) view.loader = loader_named(*target.loader);
    std::ranges::copy(target.allowed, std::back_inserter(view.allowed));
    if (target.shard_size)
      view.output.shard_size = parse_shard_size(Node::of_text(*target.shard_size, "--shard-size"));
  }
  return recipe;
}

}  // namespace graftfs
