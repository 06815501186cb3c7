#include "avx512.h"

#include "row_kernels.h"

namespace k3 {

InstructionSet Avx512() { return Describe<Floats512>("avx512"); }

}  // namespace k3
