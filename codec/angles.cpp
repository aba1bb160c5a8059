#include "codec/angles.h"

#include <cmath>
#include <numbers>

namespace graftfs {

double sine(double angle) {
  const double x = std::remainder(angle, 2 * std::numbers::pi);
  double series = 1;
  for (int n = 30; n > 0; n -= 2) series = 1 - series * x * x / (n * (n + 1));
  return x * series;
}

double cosine(double angle) { return sine(angle + std::numbers::pi / 2); }

double arc_cosine(double value) {
  if (value >= 1) return 0;
  if (value <= -1) return std::numbers::pi;
  // The tangent of half the angle. Three more halvings make its series short.
  double tangent = std::sqrt((1 - value) / (1 + value));
  for (int i = 0; i < 3; ++i) tangent /= 1 + std::sqrt(1 + tangent * tangent);
  double series = 0;
  for (int n = 25; n > 0; n -= 2) series = 1.0 / n - series * tangent * tangent;
  return 16 * tangent * series;
}

}  // namespace graftfs
