#include "avx512.h"

#include "rounding_kernels.h"
#include "row_kernels.h"

namespace k3 {

InstructionSet Avx512() { return WithRounding<Floats512>(Describe<Floats512>("avx512")); }

}  // namespace k3
