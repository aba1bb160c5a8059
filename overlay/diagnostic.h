#pragma once

// Diagnostics are what graftfs reports about a view. Policy applies --strict, --for and --allow.

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "base/error.h"
#include "overlay/diagnostic_codes.h"

namespace graftfs {

enum class Loader : uint8_t { Transformers, Vllm, Sglang, MlxLm, LlamaCpp };

struct LoaderNames {
  Loader loader;
  std::string_view in_recipe;
  std::string_view in_message;  // With the version whose behaviour graftfs knows.
};

inline constexpr std::array<LoaderNames, 5> kLoaders{{
    {Loader::Transformers, "transformers", "transformers 5.27"},
    {Loader::Vllm, "vllm", "vLLM 0.36"},
    {Loader::Sglang, "sglang", "SGLang 1.0"},
    {Loader::MlxLm, "mlx-lm", "mlx-lm 0.32"},
    {Loader::LlamaCpp, "llama.cpp", "llama.cpp"},
}};

constexpr const LoaderNames& names_of(Loader loader) {
  return kLoaders.at(static_cast<size_t>(loader));
}

// Lists the loaders for a message, as in "vLLM 0.36 and SGLang 1.0".
std::string loaders_text(const std::vector<Loader>& loaders);

std::vector<std::string_view> allowable_codes();

struct Diagnostic {
  Code code;
  std::string text;  // In a message, it follows the names of `loaders`.
  std::string place = {};
  std::vector<Loader> loaders = {};  // Empty if it concerns every loader.
  WayOut way_out = {};
  std::vector<std::string> tensors = {};  // The tensors that were left alone.
  // The keys of the config that a later step may correct. An empty list stands for any.
  std::optional<std::vector<std::string>> settings = {};
  bool is_allowed = false;
  // A later step of one of these names withdraws it. If there are `subjects`, which are files or
  // tensors, that step must replace one.
  std::vector<std::string_view> settled_by = {};
  std::vector<std::string> subjects = {};

  Diagnostic& at(std::string where);
  Diagnostic& concerning(std::vector<Loader> some);
  Diagnostic& mended_by(WayOut way);
  Diagnostic& until(std::vector<std::string_view> steps, std::vector<std::string> replaced = {});

  bool is_note() const { return code.severity == Severity::Note; }
  std::string message() const;
};

// Collects what sources, steps and checks report.
class Diagnostics {
 public:
  // The returned reference is valid until the next diagnostic is added.
  template <typename... Args>
  Diagnostic& report(const Code& code, fmt::format_string<Args...> format, Args&&... args) {
    return add({code, fmt::format(format, std::forward<Args>(args)...)});
  }

  Diagnostic& add(Diagnostic diagnostic) { return all.emplace_back(std::move(diagnostic)); }
  void add(const Diagnostics& more) { all.insert(all.end(), more.all.begin(), more.all.end()); }

  // Tensors that are left alone for the same reason share one diagnostic.
  void leave_alone(std::string tensor, const std::string& reason);

  std::vector<Diagnostic> all;

 private:
  std::map<std::string, size_t> by_reason_;
};

struct Policy {
  bool strict = false;
  std::optional<Loader> loader = {};      // The view's `for`.
  std::vector<std::string> allowed = {};  // The view's `allow`.

  // Drops repeats and what concerns only other loaders, and makes advice of what is allowed.
  // Returns the error, if the view is refused.
  std::optional<Error> apply(Diagnostics& diagnostics) const;
};

}  // namespace graftfs
