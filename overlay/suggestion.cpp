#include "overlay/suggestion.h"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <optional>

#include "base/text.h"

namespace graftfs {
namespace {

// A row applies only where `meant` is among the candidates, which tells a flag from a key or a
// scheme. Without `advice`, it suggests `meant` itself.
struct Synonym {
  const char* words;  // A regular expression, in lower case and with dashes for underscores.
  std::string_view meant, advice = {};
};

constexpr Synonym kSynonyms[] = {
    // Commands, and topics of help.
    {"serve|launch|exec", "run"},
    {"convert|save|write|build", "export"},
    {"info|inspect|explain|dry-?run", "plan"},
    {"list|show|tensors", "ls"},
    {"compare", "diff"},
    {"check|validate", "verify"},
    {"mounts|ps", "status"},
    {"stop", "unmount"},
    {"clean|clear|prune|gc", "cache", "`graftfs cache prune` empties the cache"},
    {"version", "mount", "did you mean '--version'?"},
    {"mergekit|slerp|ties|dare", "merge"},
    {"each|watch", "sweep"},
    {"ollama|llama.?cpp", "gguf"},
    {"warnings?|diagnostics?|errors?", "codes"},
    {"merge", "run",
     "write `graftfs export ties.yaml DIR` for a mergekit config, or `graftfs export BASE DIR "
     "--lora ADAPTER`"},
    // Flags.
    {"-o|--(out|output|save)(-?(dir|file|path|folder))?", "DIR",
     "give the folder after the target"},
    {"--(model|input|source|recipe)(-?(dir|path|id))?", "TARGET",
     "give it as the target, with no flag"},
    {"--((torch|out)-)?dtype|--(half|fp16|bf16|precision)", "--cast"},
    {"-q|--(quantization|scheme|outtype|q?type|q?-?bits|load-in-[48]bit)", "--quantize"},
    {"--(adapter|peft|lora)(-(path|modules|model))?|--adapters", "--lora"},
    {"--base-model(-id|-path)?", "--base"},
    {"--(drop|remove|delete|exclude)", "--strip"},
    {"--(include|only|extract)", "--keep"},
    {"--(loader|backend|engine|target)", "--for"},
    {"--(max-shard-size|split-max-size|out-shard-size)", "--shard-size"},
    {"--(overwrite|replace)", "--force"},
    {"-j|--(jobs|workers|n-?threads|num-threads)", "--threads"},
    {"-v+|--(verbose|debug|quiet)", "--log-level"},
    {"--dry-?run", "TARGET", "`graftfs plan` says what it would do"},
    {"--no-cache", "--cache-size", "`--cache-size 0` turns the cache off"},
    {"--(revision|branch)", "TARGET", "write it in the model's name, as in org/name@revision"},
    {"--(hf-)?token", "TARGET", "graftfs takes the token from HF_TOKEN, or from `hf auth login`"},
    {"--offline", "TARGET", "set HF_HUB_OFFLINE=1"},
    {"--(q-)?group-?size", "--step",
     "write it as in --step 'quantize: {scheme: w4a16, group_size: 64}'"},
    {"--(lora-)?(alpha|scaled?|strength)", "--lora",
     "an adapter's scale follows it, as in --lora ./adapter:0.5"},
    {"--(merge|mergekit)", "TARGET", "a mergekit config is a target; see `graftfs help merge`"},
    // Steps and keys.
    {"drop|remove|delete", "strip"},
    {"adapter|peft", "lora"},
    {"dtype", "cast"},
    {"merge|average|mean", "blend",
     "`blend` adds up models, and `graftfs help merge` has other methods"},
    {"transpose", "permute"},
    {"source|model|path|base|input", "from"},
    {"ignore|exclude", "skip"},
    {"targets|include|patterns?", "tensors"},
    {"alpha|strength|weight", "scale"},
    {"dtype", "to"},
    {"dims?", "axis"},
    {"format", "container"},
    {"max-shard-size", "shard_size"},
    // Loaders.
    {"ollama|lm-?studio|kobold-?cpp|llama-(server|cli)|gguf", "llama.cpp"},
    {"hf|hugging-?face|pytorch|torch|peft", "transformers"},
    // Schemes and dtypes.
    {"(b?f|fp|b?float)(16|32)|half", "fp8", "that is a dtype, which `cast` (--cast) gives"},
    {"(fp8|w8a8)-(dynamic|e4m3|fp8)|float8.*|e4m3", "fp8"},
    {"(auto-?)?(awq|gptq)(-.*)?", "w4a16",
     "graftfs runs no model, so it cannot make that; w4a16 with an imatrix is nearest"},
    {"(gguf-)?iq[1-3]-.*", "gguf-q2_k",
     "graftfs makes no IQ1 to IQ3; its smallest mixes are gguf-q2_k and gguf-q3_k_s"},
    {"(gguf-)?q4-k|gguf", "gguf-q4_k_m"},
    {"(gguf-)?q5-k", "gguf-q5_k_m"},
    {"(gguf-)?q3-k", "gguf-q3_k_m"},
    {"mlx(-4-?bit)?", "mlx-q4"},
    {"fp4|nvfp4a16", "nvfp4"},
    {"int4|q4|4(-?bit)?|nf4|bnb.*", "w4a16",
     "for 4 bits, take w4a16 or nvfp4 for a server, mlx-q4, or gguf-q4_k_m"},
    {"int8|q8|w8a8|8(-?bit)?", "w8a16",
     "for 8 bits, take w8a16 or fp8 for a server, mlx-q8, or gguf-q8_0"},
    {"half", "f16"},
    {"fp8|float8.*|int[48]|nvfp4", "bf16",
     "that is no dtype of `cast`, so give `quantize` (--quantize) a scheme"}};

std::string did_you_mean(std::string_view word) {
  return fmt::format("; did you mean '{}'?", word);
}

std::string letters_and_digits(std::string_view text) {
  std::string kept = lower_case(text);
  std::erase_if(kept, [](unsigned char each) { return std::isalnum(each) == 0; });
  return kept;
}

std::string digits_of(std::string text) {
  std::erase_if(text, [](unsigned char each) { return std::isdigit(each) == 0; });
  return text;
}

// Less is nearer. Another digit is no slip, since it means another number of bits.
std::optional<size_t> nearness(const std::string& typed, std::string_view candidate) {
  constexpr size_t kShortestStart = 3, kLettersPerSlip = 4;
  const std::string whole = letters_and_digits(candidate);
  if (typed == whole) return 0;
  // A scheme may lack its family, as in Q4_K_M.
  if (const size_t dash = candidate.find('-'); dash != 0 && dash != std::string_view::npos &&
                                               typed == letters_and_digits(candidate.substr(dash)))
    return 1;
  if (digits_of(typed) != digits_of(whole)) return std::nullopt;
  size_t slips = edit_distance(typed, whole);
  if (slips == 2 && std::ranges::is_permutation(typed, whole)) slips = 1;
  if (slips <= std::max(typed.size(), whole.size()) / kLettersPerSlip) return 1 + slips;
  if (typed.size() >= kShortestStart && whole.starts_with(typed)) return whole.size();
  return std::nullopt;
}

constexpr size_t kLongestGuessed = 100;

}  // namespace

std::string advice_by_meaning(std::string_view text, const Candidates& candidates) {
  std::string word = lower_case(text.substr(0, kLongestGuessed));
  std::ranges::replace(word, '_', '-');
  for (const auto& [words, meant, advice] : kSynonyms)
    if (std::ranges::count(candidates, meant) > 0 && RE2::FullMatch(word, RE2(words, RE2::Latin1)))
      return advice.empty() ? did_you_mean(meant) : fmt::format("; {}", advice);
  return "";
}

std::string suggestion(std::string_view text, const Candidates& candidates, std::string_view help) {
  if (std::string advice = advice_by_meaning(text, candidates); !advice.empty()) return advice;
  const std::string typed = letters_and_digits(text.substr(0, kLongestGuessed));
  std::optional<std::pair<size_t, std::string_view>> nearest;
  for (const std::string_view candidate : candidates)
    if (const auto distance = nearness(typed, candidate.substr(0, kLongestGuessed));
        !typed.empty() && distance && (!nearest || *distance < nearest->first))
      nearest = {*distance, candidate};
  if (nearest) return did_you_mean(nearest->second);
  if (!help.empty()) return fmt::format("; see `graftfs {}`", help);
  constexpr size_t kMostListed = 16;
  if (candidates.empty() || candidates.size() > kMostListed) return "";
  return fmt::format("; expected one of {}", fmt::join(candidates, ", "));
}

}  // namespace graftfs
