#pragma once

// Guesses what a user meant by a word that graftfs does not know.

#include <string>
#include <string_view>
#include <vector>

namespace graftfs {

using Candidates = std::vector<std::string_view>;

// If `text` is another tool's word for a candidate, returns advice that starts with "; ", else "".
std::string advice_by_meaning(std::string_view text, const Candidates& candidates);

// Returns that advice, or else "; did you mean 'x'?" if a candidate is spelled nearly so. Failing
// both, it guesses nothing, and points to the command `help` or lists the candidates if they are
// few.
std::string suggestion(std::string_view text, const Candidates& candidates,
                       std::string_view help = {});

}  // namespace graftfs
