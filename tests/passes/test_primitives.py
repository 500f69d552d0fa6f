"""Each of JAX's primitives has a tiling rule, stands for operations that have, or has a reason."""

from shoehorn.profiler._ir import ELEMENTWISE, LOOPS
from shoehorn.profiler._jax.definitions import INLINED
from shoehorn.profiler._jax.jaxpr import _CALLS
from shoehorn.profiler._passes.tile.rules import _RULES

WITHOUT_A_RULE = {
    "It has an effect, whose order and number must stay": """
        check debug_callback debug_print dce_sink inspect_sharding io_callback shape_assertion
        after_all create_token unreachable
    """,
    "It works on a mutable reference, which is updated in place": """
        accum_grad_in_ref addupdate box_get box_set empty_ref free_ref freeze get get_global
        log_extend log_read new_box new_log new_ref pin run_state swap unpin create_linear
    """,
    "It is a collective, or names a device. Tiles never cross shards": """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start
        all_gather_start all_to_all all_to_all_done all_to_all_start axis_index pbroadcast
        pbroadcast_done pbroadcast_dynamic pbroadcast_start pmax pmax_scatter pmin pmin_scatter
        ppermute ppermute_done ppermute_start precv preduced psend psum psum_done psum_invariant
        psum_invariant_start psum_start pxor ragged_all_to_all reduce_scatter reduce_scatter_done
        reduce_scatter_start reduced_vary_cast reduced_vary_cast_p unreduced_pmax unreduced_pmin
        unreduced_psum unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start
        vary_unreduced_cast vary_unreduced_cast_p
    """,
    "It places an array or a computation, which must stay as the user placed it": """
        custom_partitioning device_put dynamic_update_slice_async_done
        dynamic_update_slice_async_start relayout program_order stage tie
        with_memory_space_constraint xla_metadata_call xla_metadata_value
    """,
    "Its body is inlined on a mesh": "shard_map",
    "It stands for a kernel or a module that declares no batch": """
        call_exported composite core_map cudnn_fusion mpmd_map rnn_bwd rnn_fwd
    """,
    "It is only inside a Pallas kernel": """
        delay masked_load masked_swap multiple_of num_programs program_id reciprocal run_scoped
        semaphore_read semaphore_signal semaphore_wait
    """,
    "It is gone before lowering, or only made during it": """
        call call_hi_primitive call_hi_primitive_linearized coo_spmm coo_spmv csr_spmm csr_spmv
        custom_jvp_call_jaxpr custom_lin dim_as_value dimension_size dot_product_attention_bwd
        dot_product_attention_fwd from_edtype iota_2x32_shape jaxpr_call platform_index to_edtype
        zeros_like
    """,
    "It has no operand, and is made wherever it is read": "empty empty2",
    "Its numbers depend on the whole array's shape": "rng_bit_generator rng_uniform",
    "It solves one problem, and takes no batch": "cholesky_update spsolve",
    "Its scales are shared by blocks or by the whole array, which a tile would change": """
        dot_general_ext dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper scaled_matmul
        scaled_matmul_wrapper
    """,
}


def test_no_primitive_is_overlooked(python):
    printed = python(
        """
        import gc
        import jax.experimental.checkify, jax.experimental.custom_partitioning
        import jax.experimental.pallas, jax.experimental.rnn, jax.experimental.sparse
        import jax.export, jax.extend, jax.scipy
        print(*(x.name for x in gc.get_objects() if isinstance(x, jax.extend.core.Primitive)))
        """
    )
    excused = {name for names in WITHOUT_A_RULE.values() for name in names.split()}
    handled = {*_RULES, *ELEMENTWISE, *LOOPS, *_CALLS}
    assert not excused & handled
    names = {name for name in printed.split() if not name.startswith(INLINED)}
    assert len(names) > 200
    assert not names - handled - excused
