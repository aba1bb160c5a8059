#include "cli/arguments.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>
#include <utility>

#include "base/budget.h"
#include "base/log.h"
#include "base/text.h"
#include "overlay/report/help.h"
#include "overlay/report/terminal.h"
#include "overlay/steps/same_form.h"
#include "overlay/steps/step.h"
#include "overlay/suggestion.h"

namespace graftfs {
namespace {

// Turns `help`, `help COMMAND` or `help NAME` into the command line that prints that help.
std::vector<std::string> words_for_help(const CLI::App& app, std::vector<std::string> topics) {
  if (topics.empty() || topics[0].starts_with('-') || topics[0] == "help") return {"--help"};
  Candidates names = help_names();
  if (std::ranges::count(names, topics[0]) > 0) return {"steps", topics[0]};
  for (const CLI::App* command : app.get_subcommands({})) {
    names.push_back(command->get_name());
    if (!command->check_name(topics[0])) continue;
    topics.emplace_back("--help");
    return topics;
  }
  fail("help: no command, step or topic is called '{}'{}", topics[0],
       suggestion(topics[0], names, "--help"));
}

// Meaning comes before spelling: another tool's flag, another command's, then a recipe's word.
[[noreturn]] void refuse_flag(const std::string& flag, const CLI::App& command,
                              const CLI::App& app) {
  std::vector<std::string> own;
  for (const CLI::Option* option : command.get_options()) own.push_back(option->get_name());
  Candidates names(own.begin(), own.end());
  std::string advice = advice_by_meaning(flag, names);
  Candidates owners;
  for (const CLI::App* other : app.get_subcommands({}))
    if (other->get_option_no_throw(flag) != nullptr) owners.push_back(other->get_name());
  if (advice.empty() && !owners.empty())
    fail("{} has no {}, which goes with {}", command.get_name(), flag, fmt::join(owners, ", "));
  std::erase_if(names, [](std::string_view name) { return !name.starts_with("--"); });
  if (advice.empty() && std::ranges::count(names, "--step") > 0 &&
      std::ranges::count(names, "-" + flag) == 0)
    advice = advice_on_recipe_word(flag);
  if (advice.empty())
    advice = suggestion(flag, names,
                        command.get_parent() != &app || app.get_name().empty()
                            ? "--help"
                            : command.get_name() + " --help");
  fail("unknown flag '{}'{}", flag, advice);
}

// After a parse has failed, throws for the first flag or word that the command has no place for.
void refuse_unknown_word(const CLI::App& app) {
  const CLI::App* command = &app;
  while (!command->get_subcommands().empty()) command = command->get_subcommands().front();
  for (const std::string& word : app.remaining(true)) {
    // `--dequantize` may stand before the target, so it takes no word after it.
    if (const CLI::Option* decoding = command->get_option_no_throw("--dequantize");
        decoding != nullptr && decoding->count() > 0 && float_dtype_named(word))
      fail("write --dequantize={0}, with '=', to give it the dtype {0}", word);
    const std::string flag = word.substr(0, word.find('='));
    if (flag.starts_with('-') && flag != "--" && flag != "-") refuse_flag(flag, *command, app);
  }
  const std::vector<std::string> extra = command->remaining();
  if (extra.empty() || command->get_option_no_throw("TARGET") == nullptr) return;
  fail("{} has one target, and no place for '{}'; {}", command->get_name(), extra.front(),
       command->check_name("run") ? "put -- before the command, as in `-- vllm serve {}`"
                                  : "a further model goes with a step, such as --lora or --graft");
}

constexpr unsigned kMostParts = 100'000;

std::string overview() {
  return fmt::format(R"(TARGET is a recipe (.yaml, .yml, .json, or - for standard input) or a model,
followed by any step flags. A model is a folder, one safetensors, GGUF or PyTorch
file, a mergekit config, or a Hub id such as org/name or hf://org/name@revision.

`graftfs help NAME` explains a command, a step, a warning's code, or a topic.
Topics: {}

Examples:
  graftfs mount ./finetune /mnt/model --graft 'mtp.*=./base'
  graftfs run ./finetune --quantize nvfp4 -- vllm serve {{}}
  graftfs run ties.yaml --quantize fp8 -- vllm serve {{}}
  graftfs plan recipe.yaml

Exit status: 0 success; 1 a difference or a fault found; 2 refused or failed.)",
                     fmt::join(help_topics(), ", "));
}

// The completions take a flag's values from such a list in its help.
std::string one_of(const std::vector<std::string_view>& values) {
  constexpr size_t kHelpColumns = 48;
  std::string lines =
      Terminal{.width = kHelpColumns}.wrap("", fmt::format("One of {}", fmt::join(values, ", ")));
  lines.pop_back();
  return lines;
}

struct StepFlagHelp {
  const char *name, *value;
  std::string help;
};

std::vector<StepFlagHelp> step_flags() {
  return {{"--strip", "PATTERN", "Remove the tensors that match; * is any text"},
          {"--keep", "PATTERN", "Remove all other tensors"},
          {"--rename", "PATTERN=TEMPLATE", "Rename, as in `_orig_mod.*=*`"},
          {"--graft", "PATTERN=SOURCE", "Add the matching tensors of another model"},
          {"--layers", "ORDER", "Choose layers, as in 0-15,8-31 or 4-"},
          {"--lora", "SOURCE[:SCALE]", "Merge a LoRA adapter"},
          {"--cast", "DTYPE", "Convert floats. " + one_of(float_dtype_names())},
          {"--dequantize", nullptr, "Decode quantized weights to bf16, or as in\n--dequantize=f16"},
          {"--quantize", "SCHEME", one_of(quantize_choices())},
          {"--step", "YAML", "Any of `graftfs steps`, as in 'layers: 0-15'"}};
}

// A step is no command, though other tools have it as one.
std::string advice_on_command(const std::string& word, const Candidates& commands) {
  const auto step = std::ranges::find(all_steps(), word, &Step::name);
  if (step == all_steps().end()) return suggestion(word, commands, "--help");
  const std::vector<StepFlagHelp> flags = step_flags();
  const auto flag = std::ranges::find(flags, "--" + word, &StepFlagHelp::name);
  return fmt::format("; it is a step, as in `graftfs export MODEL DIR {}`",
                     flag == flags.end()      ? fmt::format("--step '{}: {}'", word, step->example)
                     : flag->value == nullptr ? flag->name
                                              : fmt::format("{} {}", flag->name, flag->value));
}

// The flags that -o can give too, since an fstab line has no other way.
constexpr std::string_view kFlagsAsOptions[] = {
    "cache",    "cache_size", "threads", "view",  "strict",     "symlinks", "lazy", "log_level",
    "log_file", "for",        "set",     "watch", "shard_size", "allow",    "warm", "base"};

void parse_part(const std::string& text, Arguments& arguments) {
  if (!RE2::FullMatch(text, R"((\d+)/(\d+))", &arguments.part, &arguments.parts) ||
      arguments.part >= arguments.parts || arguments.parts > kMostParts)
    fail("--part: expected I/N with I from 0 to N-1, as in 0/4, but found '{}'", text);
}

// Declares one command and its flags, which fill in `arguments` as they are parsed.
class CommandFlags {
 public:
  CommandFlags(CLI::App& parent, Arguments& arguments, const char* name, const char* help)
      : app_(*parent.add_subcommand(name, help)), arguments_(arguments) {
    app_.footer("");
    app_.callback([&arguments, &parent, name] {
      arguments.command =
          parent.get_parent() ? fmt::format("{} {}", parent.get_name(), name) : name;
    });
    static const std::vector<std::string_view> levels{"debug", "info", "warning", "error"};
    app_.add_option("--log-level", arguments.log_level, one_of(levels))
        ->check(
            CLI::IsMember(std::vector<std::string>(levels.begin(), levels.end())).description(""))
        ->type_name("LEVEL");
  }

  CommandFlags& alias(const char* name) {
    app_.alias(name);
    return *this;
  }

  CommandFlags& flag(const char* name, bool& value, const char* help) {
    app_.add_flag(name, value, help);
    return *this;
  }

  CommandFlags& option(const char* name, const char* value, const std::string& help,
                       const std::function<void(const std::string&)>& take) {
    const bool is_path = is_one_of(value, {"FILE", "DIR"}) || std::string_view(name) == "DIR";
    const auto checked = [=](const std::string& text) {
      if (is_path && text.empty()) fail("{} is empty", name);
      take(text);
    };
    app_.add_option_function<std::string>(name, checked, help)->type_name(value);
    return *this;
  }

  CommandFlags& folder(const char* help, bool is_required = true) {
    option("DIR", "", help,
           [&folder = arguments_.folder](const std::string& text) { folder = text; });
    app_.get_option("DIR")->required(is_required);
    return *this;
  }

  CommandFlags& json() { return flag("--json", arguments_.json, "Report as JSON"); }

  CommandFlags& cache() {
    Arguments& arguments = arguments_;
    option("--cache", "DIR",
           "The cache. Default: $GRAFTFS_CACHE, else\n$XDG_CACHE_HOME/graftfs or ~/.cache/graftfs",
           [&](const std::string& text) { arguments.cache = text; });
    return option(
        "--cache-size", "SIZE", "Its limit, as 200G; 0 turns it off.\nDefault: half the free disk",
        [&](const std::string& text) {
          arguments.cache_size = with_context("--cache-size", [&] { return parse_size(text); });
        });
  }

  CommandFlags& targets(std::initializer_list<const char*> names = {"TARGET"}) {
    for (const char* name : names)
      app_.add_option(name)->description("A recipe or a model, with any step flags")->required();
    static const std::vector<StepFlagHelp> flags = step_flags();
    for (const auto& [name, value, help] : flags) {
      CLI::Option* step =
          value == nullptr ? app_.add_flag(name) : app_.add_option(name)->type_name(value);
      step->description(help)->take_all()->group("Steps, applied in the order typed");
    }
    app_.add_option("--base")
        ->description(
            "The model that the target was trained from,\nwhose names, dtypes and other files it "
            "gets")
        ->type_name("SOURCE")
        ->take_all();
    app_.add_option("--imatrix")
        ->description("An importance matrix for each --quantize of the\ntarget before it")
        ->type_name("SOURCE")
        ->take_all();
    app_.add_option("--set")
        ->description("Give ${NAME} a value in the target before it")
        ->type_name("NAME=VALUE")
        ->take_all();
    app_.add_option("--threads", arguments_.threads, "Compute threads. Default: one for each core")
        ->check(CLI::Range(1U, Budget::kMostThreads).description(""))
        ->type_name("N");
    option("--view", "NAME", "Use only this view of the recipe, at the root",
           [&view = arguments_.view](const std::string& text) { view = text; });
    option("--for", "LOADER",
           "Suit a loader, and refuse what it misreads.\n" + one_of(loader_names()),
           [&loader = arguments_.loader](const std::string& text) {
             if (std::ranges::count(loader_names(), text) == 0)
               fail("--for: unknown loader '{}'{}", text, suggestion(text, loader_names()));
             loader = text;
           });
    app_.add_option("--allow", arguments_.allowed,
                    "Make a refusal a warning, by the code that it names")
        ->each([](const std::string& text) {
          if (std::ranges::count(allowable_codes(), text) == 0)
            fail("--allow: '{}' is no code that can be allowed{}", text,
                 suggestion(text, allowable_codes(), "help codes"));
        })
        ->allow_extra_args(false)
        ->delimiter(',')
        ->type_name("CODE");
    option("--shard-size", "SIZE", "Split the weights into files of at most, say, 2GB",
           [&size = arguments_.shard_size](const std::string& text) { size = text; });
    return flag("--strict", arguments_.strict, "Make warnings of a broken view errors").cache();
  }

  CommandFlags& symlinks() {
    return flag("--symlinks", arguments_.symlinks, "Show whole source shards as links");
  }

  CommandFlags& serving() {
    app_.add_option("-o")
        ->description("Mount options, such as allow_other")
        ->type_name("A,B=C")
        ->take_all();
    option("--log-file", "FILE", "Append the daemon's log to a file",
           [&file = arguments_.log_file](const std::string& text) {
             file = std::filesystem::absolute(text);
           });
    flag("--watch", arguments_.watch, "Reload when the recipe or its folders change");
    return symlinks().flag("--lazy", arguments_.lazy,
                           "Download from the Hub on read, not beforehand");
  }

 private:
  CLI::App& app_;
  Arguments& arguments_;
};

void declare_commands(CLI::App& app, Arguments& arguments) {
  const auto command = [&](const char* name, const char* help) {
    return CommandFlags(app, arguments, name, help);
  };
  constexpr const char* kUnfolded = "Do not fold repeated layers into one row";
  command("mount", "Show the changed model in a folder")
      .targets()
      .folder("The mount point")
      .serving()
      .flag("--warm", arguments.warm, "Start to fill the cache at once")
      .flag("-f,--foreground", arguments.foreground, "Stay in the foreground");
  command("unmount", "Unmount, and wait for the daemon to end")
      .alias("umount")
      .folder("The mount point")
      .flag("--force", arguments.force, "Unmount even if files are open, which then fail");
  command("run", "Mount while `-- CMD...` runs; {} is the folder")
      .targets()
      .serving()
      .flag("--thin", arguments.thin, "Give CMD a thin folder, which has no weights")
      .flag("--no-warm", arguments.no_warm, "Compute nothing until it is read")
      .flag("--no-mount", arguments.no_mount, "Use real files, as without FUSE")
      .flag("--linger", arguments.linger, "After CMD, serve open files until they close");
  command("export", "Write the same bytes as real files")
      .targets()
      .folder("A new or empty folder, or NAME.gguf")
      .symlinks()
      .flag("--thin", arguments.thin, "Write graftfs.json in place of the weights")
      .flag("--manifest", arguments.write_manifest, "Add graftfs-manifest.json")
      .flag("--force", arguments.force, "Replace the one model that DIR holds")
      .option("--umask", "MASK",
              "Set every mode by this mask, as 022.\nDefault: no more readable than the inputs",
              [&](const std::string& text) {
                if (!RE2::FullMatch(text, "(?:0o|0)?(0?[0-7]{1,2})",
                                    RE2::Octal(&arguments.umask.emplace())))
                  fail("--umask: expected an octal mask from 000 to 077, but found '{}'", text);
              })
      .json();
  command("plan", "Say what each step does and what it costs").targets().json();
  command("ls", "List tensors")
      .targets()
      .option("PATTERN", "", "Only the tensors that match",
              [&](const std::string& text) { arguments.pattern = text; })
      .flag("--all", arguments.all, kUnfolded)
      .json();
  command("diff", "Compare two targets")
      .targets({"A", "B"})
      .flag("--values", arguments.values, "Measure how far the values differ")
      .option("--sort", "ORDER",
              "By change, the largest comes first.\n" + one_of({"name", "change"}),
              [&](const std::string& text) {
                if (!is_one_of(text, {"name", "change"}))
                  fail("--sort: expected name or change but found '{}'", text);
                arguments.sorts_by_change = text == "change";
              })
      .flag("--all", arguments.all, kUnfolded)
      .json();
  command("schemes", "Compare the size and error of every scheme")
      .targets()
      .option("--fit", "SIZE", "List only those that fit, as in 24GB, best first",
              [&](const std::string& text) {
                arguments.fit = with_context("--fit", [&] { return parse_size(text); });
              })
      .json();
  command("verify", "Read every byte, and check pins, values and cache")
      .targets()
      .option("--manifest", "FILE", "Write the provenance record",
              [&](const std::string& text) { arguments.manifest = text; })
      .json();
  command("warm", "Fill the cache")
      .targets()
      .option("--part", "I/N", "Do one share of the work; I counts from 0",
              [&](const std::string& text) { parse_part(text, arguments); })
      .flag("--copies", arguments.copies, "Also cache shards that need no computation")
      .json();
  command("status", "Show how a mount is doing, or list your mounts")
      .folder("The mount point", false)
      .json();
  command("reload", "Make a mount read its recipe again").folder("The mount point").json();
  command("restart", "Upgrade a mount's daemon, while files stay open")
      .folder("The mount point")
      .json();
  command("steps", "List the steps, or explain one")
      .option("NAME", "", "A step, such as graft",
              [&](const std::string& text) { arguments.step = text; });
  command("schema", "Print a JSON Schema for recipes");

  CLI::App& cache =
      *app.add_subcommand("cache", "Show or trim the cache")->require_subcommand(1)->footer("");
  CommandFlags(cache, arguments, "ls", "List what the cache holds").cache().json();
  CommandFlags(cache, arguments, "prune", "Evict what is not in use, down to --cache-size if given")
      .cache()
      .json();
}

// Step flags, --base, --imatrix and --set apply to the target before them, or to the first target
// if none precedes them.
std::vector<Target> targets_in_order(const CLI::App& command, const Target* origin) {
  std::vector<Target> targets;
  Target leading;
  std::map<const CLI::Option*, size_t> seen;
  for (const CLI::Option* option : command.parse_order()) {
    const std::string name = option->get_name();
    const auto value = [&] { return option->results().at(seen[option]++); };
    Target& last = targets.empty() ? leading : targets.back();
    if (name == "TARGET" || name == "A" || name == "B") {
      Target& target = targets.emplace_back(std::exchange(leading, {}));
      target.name = value();
      target.working_folder =
          origin != nullptr ? origin->working_folder : std::filesystem::current_path();
      target.piped_recipe =
          origin != nullptr ? origin->piped_recipe : read_piped_recipe(target.name);
    } else if (name == "--set") {
      last.assignments.push_back(value());
    } else if (is_one_of(name, {"--base", "--imatrix"}) ||
               option->get_group().starts_with("Steps")) {
      last.flags.push_back({name, value()});
    }
  }
  return targets;
}

void take_targets(const CLI::App& command, const Target* origin, Arguments& arguments) {
  arguments.targets = targets_in_order(command, origin);
  for (Target& target : arguments.targets) {
    target.loader = arguments.loader;
    target.allowed = arguments.allowed;
    target.shard_size = arguments.shard_size;
  }
}

// For those who store no weights. A pod's user may have no home.
void make_cache_optional(Arguments& arguments) {
  if (!arguments.cache && !has_default_cache_folder()) arguments.cache_size = 0;
}

// Moves `-o` lists out of the words: flags go back in as flags, and the rest are returned.
std::vector<std::string> take_mount_options(std::vector<std::string>& words) {
  std::vector<std::string> kept, options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (!word->starts_with("-o") || (*word == "-o" && word + 1 == words.end())) {
      kept.push_back(*word);
      continue;
    }
    // A value in double quotes may hold commas, as an SELinux label does.
    static const RE2 item(R"(([^,=]*="[^"]*"|[^,]+))", RE2::Latin1);
    const std::string text = *word == "-o" ? *++word : word->substr(2);
    re2::StringPiece list(text);
    for (std::string option; RE2::FindAndConsume(&list, item, &option);) {
      const std::string name = option.substr(0, option.find('='));
      if (std::ranges::count(kFlagsAsOptions, name) > 0) {
        std::replace(option.begin(), option.begin() + std::ssize(name), '_', '-');
        kept.push_back("--" + option);
      } else {
        options.push_back(option);
      }
    }
  }
  words = std::move(kept);
  return options;
}

}  // namespace

OpenOptions open_options(const Arguments& arguments, Reads reads) {
  return {.reads = reads,
          .threads = arguments.threads,
          .view = arguments.view,
          .strict = arguments.strict,
          .lazy = arguments.lazy,
          .offline = arguments.offline,
          .confine_links = arguments.mount.admits_others(),
          .watch = arguments.watch,
          .warn = [](const std::string& text) { logger().warn("{}", text); }};
}

std::optional<Arguments> parse_arguments(std::vector<std::string> words, const Target* origin) {
  Arguments arguments{.words = words};
  arguments.threads = Budget::own().threads;
  CLI::App app("Mount a changed model as real files, without copying it.", "graftfs");
  app.get_formatter()->column_width(30);
  app.set_version_flag("--version", "graftfs " GRAFTFS_VERSION);
  app.require_subcommand(1)->footer(overview());
  declare_commands(app, arguments);
  std::vector<std::string_view> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());

  std::vector<std::string> options;
  if (words.empty()) fail("a command is needed; see `graftfs --help`");
  if (words[0] == "help") words = words_for_help(app, {words.begin() + 1, words.end()});
  const auto is_named = [&](const CLI::App* command) { return command->check_name(words[0]); };
  if (!words[0].starts_with('-') && std::as_const(app).get_subcommands(is_named).empty()) {
    // mount(8) runs `graftfs SOURCE DIR -o OPTIONS` for the type fuse.graftfs, and knows a mount
    // that it has made by that source.
    const bool is_guess = std::ranges::count(all_steps(), words[0], &Step::name) > 0 ||
                          !advice_by_meaning(words[0], names).empty();
    if (words.size() != 4 || words[2] != "-o" || is_guess)
      fail("unknown command '{}'{}", words[0], advice_on_command(words[0], names));
    options.push_back("fsname=" + words[0]);
    words.insert(words.begin(), "mount");
  }
  if (const auto dashes = std::ranges::find(words, "--");
      words[0] == "run" && dashes != words.end()) {
    arguments.program.assign(dashes + 1, words.end());
    words.erase(dashes, words.end());
  }
  if (words[0] == "mount" || words[0] == "run")
    std::ranges::move(take_mount_options(words), std::back_inserter(options));
  const std::string help = words[0].starts_with('-') ? "--help" : words[0] + " --help";
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse_unknown_word(app);
    if (app.got_subcommand("cache") && app.get_subcommand("cache")->get_subcommands().empty())
      fail("write `graftfs cache ls` to list the cache, or `graftfs cache prune` to empty it");
    fail("{}; see `graftfs {}`", error.what(), help);
  }
  take_targets(*app.get_subcommands().front(), origin, arguments);
  arguments.mount = parse_mount_options(options);
  if (arguments.thin) make_cache_optional(arguments);
  return arguments;
}

Arguments parse_open_arguments(std::vector<std::string> words, const Target& origin) {
  Arguments arguments{.words = words};
  arguments.threads = Budget::own().threads;
  CLI::App app;
  app.set_help_flag();
  CommandFlags(app, arguments, "open", "")
      .targets()
      .flag("--lazy", arguments.lazy, "")
      .flag("--offline", arguments.offline, "")
      .flag("--store", arguments.store, "");
  try {
    std::ranges::reverse(words);
    words.emplace_back("open");
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    refuse_unknown_word(app);
    fail("{}", error.what());
  }
  take_targets(*app.get_subcommands().front(), &origin, arguments);
  if (!arguments.store) make_cache_optional(arguments);
  return arguments;
}

}  // namespace graftfs
