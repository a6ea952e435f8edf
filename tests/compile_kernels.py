"""Compiles each Triton kernel for an H100, at Qwen3-0.6B's shape, without launching it. It needs no GPU."""

from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from longreach.common.attention import AttentionPlan
from longreach.common.fused_ops import FusedLinear, RMSNormWeights, RotaryInputs
from longreach.common.triton_ops import TritonOps
from longreach.grouping.sparse_attention import build_sparse_blocks


class MockDriver(SimpleNamespace):
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


triton.runtime.driver.set_active(MockDriver())
triton.JITFunction.__getitem__ = lambda kernel, grid: partial(kernel.run, grid=grid, warmup=True)

ops, zeros, indices = TritonOps(), partial(torch.zeros, dtype=torch.bfloat16), torch.arange(1000, 1200)
blocks = build_sparse_blocks(1000, 1190, [0], indices[None] < 1190, None)
buffer, norm = zeros(2, 1, 8, 1200, 128), RMSNormWeights(zeros(1024), 1e-6)
ops.attend(zeros(1, 200, 16, 128), *buffer, AttentionPlan(indices, torch.zeros(1, 1201), 10, None, blocks), 0.1)
rotary = RotaryInputs.from_position_embeddings(zeros(1, 1, 128), zeros(1, 1, 128))
states = ops.project(zeros(1, 1, 1024), FusedLinear([(zeros(size, 1024), None) for size in (2048, 1024, 1024)], norm))
ops.rotate_and_cache(states, buffer, indices[:1], rotary, [norm, norm])
ops.project(zeros(1, 1, 1024), FusedLinear([(zeros(64, 1024), zeros(64))] * 2, norm, "silu"))
ops.project(zeros(1, 1, 1024), FusedLinear([(zeros(64, 1024), zeros(64))], activation="gelu"))
ops.project(zeros(1, 1, 1024), FusedLinear([(zeros(64, 1024), None)]), residual=zeros(1, 1, 64))
ops.rotate_and_cache(states, buffer, indices[:1])
ops.activate("silu", zeros(2, 64), zeros(2, 64))
