"""Sandboxes. A provider starts processes with byte streams. Commands, files and the shell are built on those."""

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
