#include "base/error.h"
#include "overlay/model/quant/forms.h"

namespace graftfs {

Tensor encode_codes(const Tensor&, const Tensor&) { fail("not written yet"); }
Tensor encode_mlx(const Tensor&, const Tensor&) { fail("not written yet"); }

}  // namespace graftfs
