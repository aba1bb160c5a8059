#pragma once

#include <array>
#include <cstdint>
#include <string_view>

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

}  // namespace graftfs
