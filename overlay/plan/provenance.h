#pragma once

// What the models that a view is made of are called, on the Hub and by people.

#include "overlay/model/checkpoint.h"
#include "overlay/plan/recipe.h"
#include "overlay/source/remote/location.h"

namespace graftfs {

// `location` is a URL of the Hub, or a path in the Hub's cache. Null for any other.
std::optional<HubLocation> hub_location_of(const std::string& location);

// Returns the Hub id that a card or a config gives in `text`, unless it is more likely a path.
std::optional<std::string> stated_hub_id(const std::string& text);

bool is_home_folder(const std::string& path);

// Returns the name of the first of these that has one, or "".
std::string name_of_origins(const std::vector<ModelOrigin>& origins);

// Names the model that a view has just loaded. A thin folder's model keeps the name that it had
// when the folder was made, since its bytes must stay the same.
void name_model(Checkpoint& model, const Recipe& recipe, const WordScope& words);

}  // namespace graftfs
