#include "tests/eager_model.h"

#include <cstring>
#include <fstream>
#include <numeric>

#include "tests/codec/scheme_model.h"

namespace graftfs::eager {
namespace {

using numbers::Blob;
using numbers::Values;

uint64_t product(const Shape& shape, size_t from = 0) {
  return std::accumulate(shape.begin() + static_cast<ptrdiff_t>(from), shape.end(), uint64_t{1},
                         std::multiplies());
}

bool is_float(const Array& array) {
  return std::ranges::count(numbers::kPlainFloats, array.dtype) > 0;
}
bool is_matrix(const Array& array) { return array.shape.size() == 2 && !array.bytes.empty(); }

Values values_of(const Array& array) {
  Values values(product(array.shape));
  const size_t width = dtype_width(array.dtype);
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t code = 0;
    std::memcpy(&code, &array.bytes[i * width], width);
    values[i] = static_cast<float>(numbers::value_of(numbers::format_of(array.dtype), code));
  }
  return values;
}

Array random_array(Random& random) {
  constexpr std::array kDtypes{Dtype::BF16, Dtype::BF16, Dtype::F16,
                               Dtype::F32,  Dtype::U8,   Dtype::I64};
  const std::array<Shape, 6> shapes{Shape{},
                                    {0, 4},
                                    {1 + below(random, 9)},
                                    {1 + below(random, 40), 1 + below(random, 40)},
                                    {1 + below(random, 40), 128},
                                    // Some of these span several chunks.
                                    {1 + below(random, 500), below(random, 4) == 0 ? 1024U : 64U}};
  Array array{
      kDtypes.at(below(random, kDtypes.size())), shapes.at(below(random, shapes.size())), {}};
  if (is_float(array)) {
    Values values(product(array.shape));
    for (float& value : values) value = (static_cast<float>(below(random, 4001)) - 2000) / 1000;
    array.bytes = numbers::stored(array.dtype, values);
  } else {
    array.bytes.resize(product(array.shape) * dtype_width(array.dtype));
    for (std::byte& byte : array.bytes) byte = std::byte(random());
  }
  return array;
}

// A matrix whose element (row, column) is `from`'s element at place(row, column), or zero.
Array gathered(const Array& from, const Shape& shape, const auto& place) {
  const size_t width = dtype_width(from.dtype);
  Array out{from.dtype, shape, Blob(product(shape) * width)};
  for (uint64_t i = 0; i < product(shape); ++i) {
    const auto [row, column] = place(i / shape[1], i % shape[1]);
    if (row < from.shape[0] && column < from.shape[1])
      std::memcpy(&out.bytes[i * width], &from.bytes[(row * from.shape[1] + column) * width],
                  width);
  }
  return out;
}

// `size` places along `axis`, starting at `start`.
Array window(const Array& from, size_t axis, uint64_t start, uint64_t size) {
  Shape shape = from.shape;
  shape[axis] = size;
  return gathered(from, shape, [&](uint64_t row, uint64_t column) {
    return std::pair{row + (axis == 0 ? start : 0), column + (axis == 1 ? start : 0)};
  });
}

std::string fresh_name(Random& random) { return "n" + std::to_string(random()) + ".weight"; }

Json move_tensor(Random& random, Model& model, const std::string& name, const Model& donor) {
  const std::string fresh = fresh_name(random);
  switch (below(random, 4)) {
    case 0:
      if (model.size() == 1) return {};
      model.erase(name);
      return {{"strip", name}};
    case 1:
      model[fresh] = model.at(name);
      model.erase(name);
      return {{"rename", {{name, fresh}}}};
    case 2:
      model[fresh] = model.at(name);
      return {{"copy", {{name, fresh}}}};
    default:
      for (const auto& [given, array] : donor) model[given] = array;
      return {{"graft", {{"from", "donor"}, {"tensors", "*"}, {"replace", true}}}};
  }
}

Json reshape_matrix(Random& random, Model& model, const std::string& name) {
  const Array array = model.at(name);
  if (!is_matrix(array)) return {};
  const size_t axis = below(random, 2);
  const uint64_t length = array.shape[axis], cut = 1 + below(random, length + 3);
  if (below(random, 3) == 0) {
    model[name] =
        gathered(array, {array.shape[1], array.shape[0]}, [](uint64_t row, uint64_t column) {
          return std::pair{column, row};
        });
    return {{"permute", {{"tensors", name}, {"axes", {1, 0}}}}};
  }
  if (cut >= length || below(random, 3) == 0) {
    model[name] = window(array, axis, 0, cut);
    return {{"resize", {{"tensors", name}, {"axis", axis}, {"size", cut}}}};
  }
  const std::string head = fresh_name(random), tail = fresh_name(random);
  Json steps = Json::array({{{"split",
                              {{"tensors", name},
                               {"into", Json::array({head, tail})},
                               {"axis", axis},
                               {"sizes", {cut, length - cut}}}}}});
  if (below(random, 2) == 0) {
    model.erase(name);
    model[head] = window(array, axis, 0, cut);
    model[tail] = window(array, axis, cut, length - cut);
    return steps;
  }
  model[name] = gathered(array, array.shape, [&](uint64_t row, uint64_t column) {
    return axis == 0 ? std::pair{(row + cut) % length, column}
                     : std::pair{row, (column + cut) % length};
  });
  steps.push_back(
      {{"concat", {{"tensors", Json::array({tail, head})}, {"into", name}, {"axis", axis}}}});
  return steps;
}

Json change_values(Random& random, Array& array, const std::string& name) {
  if (!is_float(array)) return {};
  Values values = values_of(array);
  Json step;
  if (const uint64_t choice = below(random, 3); choice == 0) {
    for (float& value : values) value *= 0.75F;
    step = {{"scale", {{"tensors", name}, {"value", 0.75}}}};
  } else if (choice == 1) {
    for (float& value : values) value += 1;
    step = {{"add", {{"tensors", name}, {"value", 1}}}};
  } else {
    array.dtype = array.dtype == Dtype::F32 ? Dtype::BF16 : Dtype::F32;
    step = {{"cast", {{"to", array.dtype == Dtype::F32 ? "f32" : "bf16"}, {"tensors", name}}}};
  }
  array.bytes = numbers::stored(array.dtype, values);
  return step;
}

Model random_model(Random& random, const std::string& prefix) {
  Model model;
  for (uint64_t left = 1 + below(random, 10); left > 0; --left)
    model[prefix + std::to_string(left) + ".weight"] = random_array(random);
  return model;
}

// In one to three shards, with tensors in any order and headers of any length.
void write_model(Random& random, const Model& model, const Path& folder) {
  std::filesystem::create_directories(folder);
  std::map<std::string, std::vector<std::string>> shards;
  Json homes;
  for (const auto& [name, array] : model) {
    const std::string shard = "model-" + std::to_string(below(random, 3)) + ".safetensors";
    shards[shard].push_back(name);
    homes[name] = shard;
  }
  for (auto& [shard, names] : shards) {
    std::ranges::shuffle(names, random);
    Json header;
    std::string data;
    for (const std::string& name : names) {
      const Array& array = model.at(name);
      header[name] = {{"dtype", dtype_name(array.dtype)},
                      {"shape", array.shape},
                      {"data_offsets", {data.size(), data.size() + array.bytes.size()}}};
      data += text_of(array.bytes);
    }
    const std::string text = header.dump() + std::string(below(random, 8), ' ');
    const uint64_t length = text.size();
    std::ofstream(folder / shard) << text_of(std::as_bytes(std::span(&length, 1))) << text << data;
  }
  std::ofstream(folder / "model.safetensors.index.json") << Json{{"weight_map", homes}};
  std::ofstream(folder / "config.json") << "{}";
}

// Changes `model` and returns the step that does the same, or null if the step that it drew does
// not apply. The donor is in the folder "donor".
Json apply_random_step(Random& random, Model& model, const Model& donor) {
  const std::string name =
      std::next(model.begin(), static_cast<ptrdiff_t>(below(random, model.size())))->first;
  const uint64_t kind = below(random, 3);
  if (kind == 0) return move_tensor(random, model, name, donor);
  return kind == 1 ? reshape_matrix(random, model, name)
                   : change_values(random, model.at(name), name);
}

// The same for `quantize`, which must come last.
Json apply_quantize(Random& random, Model& model) {
  constexpr std::array kSchemes{"mlx-q3", "mlx-q4", "fp8", "nvfp4"};
  const auto scheme = make_scheme(kSchemes.at(below(random, kSchemes.size())));
  Json names = Json::array();
  for (const auto& [name, array] : Model(model)) {
    if (!is_float(array) || !is_matrix(array) || array.shape[1] % 64 != 0) continue;
    names.push_back(name);
    model.erase(name);
    auto bytes = numbers::SchemeModel(*scheme, array.dtype).encode(values_of(array), array.shape);
    auto next = bytes.begin();
    for (const SchemePart& part : scheme->parts(array.dtype, array.shape))
      model[name.substr(0, name.rfind('.')).append(part.suffix)] = {part.dtype, part.shape,
                                                                    *next++};
  }
  if (names.empty()) return {};
  return {{"quantize", {{"scheme", scheme->facts().name}, {"tensors", names}}}};
}

}  // namespace

Model write_random_recipe(Random& random, const Path& folder) {
  Model model = random_model(random, "base");
  const Model donor = random_model(random, "donor");
  write_model(random, model, folder / "base");
  write_model(random, donor, folder / "donor");
  Json recipe{{"from", "base"}, {"steps", Json::array()}};
  for (uint64_t left = below(random, 12); left > 0; --left)
    recipe["steps"].push_back(apply_random_step(random, model, donor));
  if (below(random, 2) == 0) recipe["steps"].push_back(apply_quantize(random, model));
  if (below(random, 3) == 0) recipe["output"] = {{"shard_size", 1 + below(random, 200'000)}};
  std::ofstream(folder / "recipe.json") << recipe;
  return model;
}

}  // namespace graftfs::eager
