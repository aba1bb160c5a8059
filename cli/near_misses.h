#pragma once

// What the command line makes of words that it does not know.

#include <CLI/CLI.hpp>

namespace graftfs {

// `help`, `help COMMAND` and `help STEP`, as the words that print that help.
std::vector<std::string> words_for_help(const CLI::App& app, std::vector<std::string> topics);

// After a parse has failed, throws for the first flag that the command lacks, if there is one.
void refuse_unknown_flag(const CLI::App& app);

}  // namespace graftfs
