"""Lowers and compiles for an H100 that is not there."""

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh

_NAME = "NVIDIA H100 80GB HBM3"
_TARGET = f"""
platform_name: "CUDA"
device_description_str: "{_NAME}"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 85000000000
  memory_bandwidth: 3350000000000
}}"""


def _targeting_h100():
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(_NAME, 132, "cuda")))


def lower(f, *args):
    with _targeting_h100():
        return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",))


def devices(count):
    """Needs JAX's CUDA plugin, and compiling for them needs ptxas, but neither needs a driver."""
    return topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=f"1x1x{count}").devices


def compile(f, *args, **options):
    (device,) = devices(1)
    args = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.sharding.make_single_device_sharding(device)) for x in args
    ]
    with _targeting_h100():
        return jax.jit(f, **options).lower(*args).compile()
