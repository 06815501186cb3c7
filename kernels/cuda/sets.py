"""The GPU's two sets of kernels."""

from kimi_k3.kernels.cuda import attention, delta_rule, delta_rule_gradient, indexer, latents, products, rows, sparse
from kimi_k3.kernels.kernel_set import Kernels

FOR_PROMPTS = Kernels(
    "cuda",
    multiply=products.multiply_widened,
    multiply_transposed=products.multiply_transposed,
    rms_norm=rows.rms_norm,
    blend=rows.blend,
    differentiable_delta_rule=delta_rule_gradient.differentiable,
    flash_attention=attention.attend,
    sparse_attention=sparse.attend,
    choose_keys=indexer.choose_for_prompt,
)
FOR_DECODING = Kernels(
    "cuda decoding",
    multiply=products.multiply_packed,
    multiply_transposed=products.multiply_transposed,
    rms_norm=rows.rms_norm,
    blend=rows.blend,
    multiply_by_head=products.multiply_by_head,
    delta_rule=delta_rule.step,
    attend=latents.attend,
    choose_keys=indexer.choose_for_decoding,
)
