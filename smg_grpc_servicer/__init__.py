"""A gRPC health and orchestration gateway in front of SGLang's schedulers."""

__version__ = "2.0.0"
