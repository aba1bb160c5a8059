#pragma once

// Trigonometry from the operations that IEEE 754 defines exactly. The last bit of libm's depends on
// the CPU and on its version, which would change cached bytes.

namespace graftfs {

double sine(double angle);
double cosine(double angle);
// A value beyond -1 or 1 counts as that bound.
double arc_cosine(double value);

}  // namespace graftfs
