"""One log format for our processes."""

import logging


def configure_logging(role: str, level: str) -> None:
    # Not the root logger: in the request manager, SGLang takes that one over.
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(f"[%(asctime)s {role}] %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    )
    logger = logging.getLogger("smg_grpc_servicer")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(level.upper())
