"""The primitives that have no rule, and what to do about each."""

DROPPED = (
    *("after_all", "check", "create_token", "dce_sink", "debug_callback", "debug_print", "inspect_sharding"),
    *("platform_index", "shape_assertion"),
)
"""No answer depends on these, so they go with the dead code."""

REASONS = {
    "it calls back into Python, which a converted model cannot; write the function in JAX": (
        "io_callback pure_callback"
    ),
    "it calls TensorFlow; write the function in JAX, or release the whole model from a SavedModel": "call_tf",
    "it is a custom kernel; use the plain JAX form of the function": (
        "core_map cudnn_fusion ffi_call pallas_call scaled_dot scaled_matmul "
        "scaled_matmul_wrapper dot_product_attention_bwd dot_product_attention_bwd_wrapper dot_product_attention_fwd "
        "dot_product_attention_fwd_wrapper dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper "
        "dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper"
    ),
    "it works across devices; convert the single-device form of the model": (
        "all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start all_gather_start "
        "all_to_all all_to_all_done all_to_all_start axis_index pbroadcast pbroadcast_done pbroadcast_dynamic "
        "pbroadcast_start pmax pmax_scatter pmin pmin_scatter ppermute ppermute_done ppermute_start precv preduced "
        "psend psum psum_done psum_invariant psum_invariant_start psum_start pvary pxor ragged_all_to_all "
        "reduce_scatter reduce_scatter_done reduce_scatter_start reduced_vary_cast reduced_vary_cast_p shard_map "
        "unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start unreduced_reduce_scatter "
        "unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p "
        "global_array_to_host_local_array host_local_array_to_global_array"
    ),
    "it uses mutable state; pass the state in and return it": (
        "accum_grad_in_ref addupdate box_get box_set create_linear empty_ref free_ref freeze get log_extend log_read "
        "new_box new_log new_ref pin run_state swap unpin get_variable new_variable set_variable"
    ),
    "no runtime has this decomposition; compute it before converting, or outside the model": (
        "cholesky_update eig eigh geqp3 geqrf hessenberg householder_product ormqr schur svd symmetric_product "
        "tridiagonal"
    ),
    "this generator or distribution only converts with a fixed key": (
        "philox2x32 philox4x32 random_gamma_grad random_poisson rng_bit_generator threefry4x32"
    ),
    "it draws from hidden state; use jax.random with a key": "rng_uniform",
    "it is internal to JAX's transformations, and has no meaning in a finished trace": (
        "broadcast_to call_hi_primitive_linearized custom_jvp_call_jaxpr custom_lin from_edtype select_and_scatter "
        "tie to_edtype unreachable"
    ),
}

REFUSED = {name: reason for reason, names in REASONS.items() for name in names.split()}
