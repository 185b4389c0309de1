"""Sandboxes. A provider gives processes with byte streams; commands, files and the shell are written once above it."""

from uni_agent.sandbox.process import ExecResult, Process
from uni_agent.sandbox.provider import KITS, Provider, ProviderConfig, SandboxSpec, Stream, load_provider
from uni_agent.sandbox.sandbox import FileError, Sandbox

__all__ = [
    "KITS",
    "ExecResult",
    "FileError",
    "Process",
    "Provider",
    "ProviderConfig",
    "Sandbox",
    "SandboxSpec",
    "Stream",
    "load_provider",
]
