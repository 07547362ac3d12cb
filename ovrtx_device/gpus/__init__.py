"""Identify one physical GPU in CUDA, NVML, EGL and Vulkan, which each number GPUs differently."""

from ovrtx_device.gpus._environment import graphics_environment
from ovrtx_device.gpus._gl_context import check_gl_context
from ovrtx_device.gpus._identity import Gpu, identify

__all__ = ["Gpu", "check_gl_context", "graphics_environment", "identify"]
